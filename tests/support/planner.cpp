// Prints the plan for a described device. The arguments are a family, then name=integer pairs that
// describe the device and the shape, and the output is such pairs too. It needs no GPU or torch.
#include <iostream>
#include <map>
#include <string>

#include "ops/attention/plan.h"
#include "ops/delta_rule/plan.h"
#include "ops/int8/plan.h"
#include "ops/loss/plan.h"
#include "ops/product/plan.h"
#include "vulkan/memory/memory_types.h"

namespace {

using namespace gpuops;
using namespace gpuops::ops;

std::map<std::string, int64_t> given;

uint32_t word(const std::string& name) {
  return u32(given[name]);
}

#define SHOW(owner, field) std::cout << #field "=" << static_cast<int64_t>((owner).field) << ' '

template <class Kernel>
void show(const Kernel& kernel) {
  std::cout << "kernel=" << kernel.specialization().name() << ' ';
  SHOW(kernel, THREADS);
}

DeviceInfo described_device() {
  const auto shape = [](const std::string& type) {
    return MatrixShape{word(type + "_m"), word(type + "_n"), word(type + "_k")};
  };
  DeviceInfo device{.kind = static_cast<vulkan::DeviceKind>(word("kind")),
                    .vendor = word("vendor"),
                    .driver_id = word("driver_id"),
                    .max_allocation_bytes = uint64_t{2} * kGiB,
                    .subgroup_size = word("subgroup_size"),
                    .narrowest_subgroup = word("narrowest_subgroup"),
                    .quick_dot = word("quick_dot") != 0,
                    .mixed_sign_dot = word("mixed_sign_dot") != 0,
                    .cores = word("cores"),
                    .max_threads = word("max_threads"),
                    .max_shared_bytes = word("max_shared_bytes"),
                    .float16_shape = shape("float16"),
                    .bfloat16_shape = shape("bfloat16"),
                    .int8_shape = shape("int8")};
  device.features = {.unified_memory = true,
                     .mapped_video = true,
                     .full_subgroups = word("full_subgroups") != 0,
                     .native_half = true,
                     .concurrent_groups = true,
                     .integer_dot = word("integer_dot") != 0,
                     .cooperative_matrix = device.float16_shape.m != 0,
                     .cooperative_matrix2 = word("cooperative_matrix2") != 0};
  vulkan::tune(device);
  return device;
}

void show_traits(const DeviceInfo& device) {
  SHOW(device, subgroup_size);
  SHOW(device.features, native_half);
  SHOW(device.features, cooperative_matrix);
  SHOW(device.features, cooperative_matrix2);
  SHOW(device.tuning, costly_precise);
}

// Of the device and a second with `other_driver` and `other_uuid`, shows those that count.
void show_distinct(const DeviceInfo& device) {
  std::vector devices{device, device};
  devices[1].index = 1;
  devices[1].driver_id = word("other_driver");
  devices[1].uuid[0] = word("other_uuid");
  vulkan::drop_duplicates(devices);
  std::cout << "kept=";
  for (const DeviceInfo& kept : devices) std::cout << kept.index << ',';
}

// Takes `heapN` in MiB, and `flagsN` and `heap_ofN` for each type. Shows the types to try in turn.
void plan_memory(const DeviceInfo& described) {
  VkPhysicalDeviceMemoryProperties memory{};
  const auto numbered = [](const char* name, uint32_t index) {
    return word(name + std::to_string(index));
  };
  for (uint32_t& i = memory.memoryHeapCount; numbered("heap", i) != 0; ++i) {
    memory.memoryHeaps[i].size = uint64_t{numbered("heap", i)} << 20;
  }
  for (uint32_t& i = memory.memoryTypeCount; numbered("flags", i) != 0; ++i) {
    memory.memoryTypes[i] = {numbered("flags", i), numbered("heap_of", i)};
  }
  DeviceInfo device = described;
  vulkan::describe_memory(memory, device);
  SHOW(device, memory_bytes);
  SHOW(device, reads_resident_quickly);
  SHOW(device.features, mapped_video);
  using enum vulkan::Placement;
  for (const auto& [name, placement] : std::map<std::string, vulkan::Placement>{
           {"video", Video}, {"resident", Resident}, {"host", Host}, {"staging", Staging}}) {
    std::cout << name << '=';
    for (const uint32_t type : memory_types(memory, device.features, placement)) {
      std::cout << type << ',';
    }
    std::cout << ' ';
  }
}

void plan_loss(const DeviceInfo& device) {
  const auto plan = cross_entropy::plan_rows(device, word("type"), given["rows"], given["classes"],
                                             cross_entropy::Pass::LossAndGradient);
  show(cross_entropy::shader::cross_entropy(plan.constants));
  SHOW(plan, parts);
  SHOW(plan, part_vectors);
}

void plan_matmul(const DeviceInfo& device) {
  const product::Shape shape{.type = word("type"),
                             .m = given["m"],
                             .n = given["n"],
                             .k = given["k"],
                             .a_along_k = given["a_transposed"] == 0,
                             .b_along_k = given["b_transposed"] != 0,
                             .batched = given["batched"] != 0};
  const auto plan = product::plan(device, shape);
  show(plan.kernel);
  SHOW(plan.kernel, TILE_M);
  SHOW(plan.kernel, TILE_N);
  SHOW(plan.kernel, TILE_K);
  SHOW(plan, splits);
  SHOW(plan, split_k);
}

void plan_quantize(const DeviceInfo& device) {
  const auto kernel = int8::plan_quantize(device, word("type"), given["rows"], given["k"], 32);
  show(kernel);
  SHOW(kernel, GROUP_ROWS);
  SHOW(kernel, LANES);
  SHOW(kernel, SUMS);
}

void plan_int8_linear(const DeviceInfo& device) {
  show(int8::plan_linear(device, {word("m"), word("n"), word("k"), true}));
}

void plan_delta_rule(const DeviceInfo& device) {
  const delta_rule::Shape shape{.constants = {.K_DIM = given["dim"], .V_DIM = given["dim"]}};
  const auto kernel = delta_rule::plan_sweep(device, shape, word("stage")).kernel;
  show(kernel);
  SHOW(kernel, LANES);
  SHOW(kernel, LINES);
}

// Over a cache, if that has a type.
void plan_attention(const DeviceInfo& device) {
  const bool cached = given.contains("cache_type");
  const attention::Shape shape{.type = word("type"),
                               .key_type = word(cached ? "cache_type" : "type"),
                               .sequences = cached ? 1 : given["sequences"],
                               .heads = 8,
                               .group = cached ? given["group"] : 4,
                               .queries = given[cached ? "tokens" : "queries"],
                               .keys = given["keys"],
                               .k_dim = given["dim"],
                               .v_dim = given["dim"],
                               .cached = cached};
  if (cached ? !attention::is_gathered(device, shape) : shape.queries == 1) {
    const auto plan = attention::plan_decoding(device, shape);
    show(plan.kernel);
    SHOW(plan.kernel, LANES);
    SHOW(plan, splits);
    return;
  }
  const auto kernel = attention::plan_tiled_kernel(device, shape, word("stage"));
  show(kernel);
  SHOW(kernel, TILE);
  SHOW(kernel, STEP);
  SHOW(kernel, DIM);
  SHOW(kernel, SLICE);
  SHOW(kernel, PART);
}

}  // namespace

int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape): that fails the test
  for (const std::string pair : std::span(arguments + 2, count - 2)) {
    given[pair.substr(0, pair.find('='))] = std::stoll(pair.substr(pair.find('=') + 1));
  }
  const std::map<std::string, void (*)(const DeviceInfo&)> families{
      {"attention", plan_attention},     {"distinct", show_distinct},
      {"int8_linear", plan_int8_linear}, {"loss", plan_loss},
      {"matmul", plan_matmul},           {"memory", plan_memory},
      {"quantize", plan_quantize},       {"sdpa", plan_attention},
      {"traits", show_traits},           {"delta_rule", plan_delta_rule}};
  families.at(arguments[1])(described_device());
}
