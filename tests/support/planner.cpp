// Prints the plan for a described device. The arguments are a family, then name=integer pairs that
// describe the device and the shape, and the output is such pairs too. It needs no GPU or torch.
#include <iostream>
#include <map>
#include <string>

#include "ops/attention/plan.h"
#include "ops/int8/plan.h"
#include "ops/loss/plan.h"
#include "ops/matmul/plan.h"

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
                    .subgroup_size = word("subgroup_size"),
                    .max_threads = word("max_threads"),
                    .max_shared_bytes = word("max_shared_bytes"),
                    .float16_shape = shape("float16"),
                    .bfloat16_shape = shape("bfloat16"),
                    .int8_shape = shape("int8")};
  device.features = {.full_subgroups = word("full_subgroups") != 0,
                     .integer_dot = word("integer_dot") != 0,
                     .cooperative_matrix = device.float16_shape.m != 0,
                     .cooperative_matrix2 = word("cooperative_matrix2") != 0};
  vulkan::tune(device);
  return device;
}

void plan_loss(const DeviceInfo& device) {
  const auto plan = cross_entropy::plan_rows(device, word("type"), given["rows"], given["classes"],
                                             cross_entropy::Pass::LossAndGradient);
  show(cross_entropy::shader::cross_entropy(plan.constants));
  SHOW(plan, parts);
  SHOW(plan, part_vectors);
}

void plan_matmul(const DeviceInfo& device) {
  const auto plan = matmul::plan(device, {word("type"), given["m"], given["n"], given["k"]});
  show(plan.kernel);
  SHOW(plan.kernel, TILE_M);
  SHOW(plan.kernel, TILE_N);
  SHOW(plan.kernel, TILE_K);
  SHOW(plan, tiles);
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
  show(int8::plan_linear(device, {word("m"), word("n"), word("k"), true, true}));
}

void plan_attention(const DeviceInfo& device) {
  const attention::Shape shape{.type = word("type"),
                               .cache_type = word("cache_type"),
                               .sequences = 1,
                               .tokens = given["tokens"],
                               .heads = 8,
                               .group = given["group"],
                               .k_dim = given["dim"],
                               .v_dim = given["dim"],
                               .keys = given["keys"]};
  if (const auto prompt = attention::plan_prompt(device, shape)) {
    show(prompt->multiply);
    return;
  }
  const auto plan = attention::plan_few_tokens(device, shape);
  show(plan.kernel);
  SHOW(plan.kernel, LANES);
  SHOW(plan, splits);
}

}  // namespace

int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape): that fails the test
  for (const std::string pair : std::span(arguments + 2, count - 2)) {
    given[pair.substr(0, pair.find('='))] = std::stoll(pair.substr(pair.find('=') + 1));
  }
  const std::map<std::string, void (*)(const DeviceInfo&)> families{
      {"attention", plan_attention},
      {"int8_linear", plan_int8_linear},
      {"loss", plan_loss},
      {"matmul", plan_matmul},
      {"quantize", plan_quantize}};
  families.at(arguments[1])(described_device());
}
