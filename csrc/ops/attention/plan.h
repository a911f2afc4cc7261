// Chooses cached_attention's kernels. See shaders/attention/attention.glsl.
#pragma once

#include "ops/planning.h"
#include "shaders/attention/parameters.h"

namespace gpuops::ops::attention {

namespace shader = shaders::attention;
using Kernel = vulkan::Kernel<shader::Parameters, shader::Constants>;

struct Shape {
  uint32_t type;  // of the query
  uint32_t cache_type;
  int64_t sequences;
  int64_t tokens;
  int64_t heads;  // of the caches
  int64_t group;  // query heads for each
  int64_t k_dim;
  int64_t v_dim;
  int64_t keys;  // at least the count of any one sequence
  bool capped;
  bool whole_vectors = true;  // in every head of the caches
  bool short_strides = true;  // those between a cache's tokens fit 32 bits
  bool masked = false;
  std::string_view textures;  // the variant of attention.comp that reads such caches

  int64_t padded_dim() const { return round_up(std::max(k_dim, v_dim), 32); }
  shader::Constants constants(uint32_t threads) const {
    return {.THREADS = threads,
            .TYPE = type,
            .CACHE_TYPE = cache_type,
            .K_DIM = k_dim,
            .V_DIM = v_dim,
            .WHOLE_VECTORS = whole_vectors,
            .CAPPED = capped,
            .MASKED = masked};
  }
};

// 1 allows KHR matrices, and 2 NVIDIA's workgroup-wide ones too.
inline int64_t allowed_extensions(const DeviceInfo& device) {
  // The matrix kernels keep a whole head's query and results in registers.
  const bool suited = !device.tuning.slow_matrices && !device.tuning.few_registers;
  return tuned("attention.extensions", suited ? 2 : 0);
}

// float32 stays float32, and a cache is not rounded to the query's type.
inline std::optional<MatrixShape> find_matrices(const DeviceInfo& device, const Shape& shape,
                                                uint32_t element) {
  const auto found = matrices_of(device, element);
  const bool usable = found && shape.type != FLOAT32 && shape.textures.empty() &&
                      (shape.cache_type == shape.type || shape.cache_type == INT8) &&
                      shape.v_dim % 8 == 0 && allowed_extensions(device) > 0 &&
                      std::max({found->m, found->n, found->k}) <= device.subgroup_size;
  return usable ? found : std::nullopt;
}

// Many tokens: one kernel copies the keys and values into dense matrices, and another multiplies.
struct PromptPlan {
  Kernel gather;
  Kernel multiply;
  int64_t gathered;  // keys of a sequence, in whole tiles
  int64_t k_bytes;   // of a sequence's copy
  int64_t v_bytes;
  int64_t gather_groups;  // for each head
};

inline std::optional<PromptPlan> plan_prompt(const DeviceInfo& device, const Shape& shape) {
  const auto matrices = find_matrices(device, shape, shape.type);
  if (!matrices || shape.tokens < tuned("attention.least_tokens", 32)) return std::nullopt;
  Kernel multiply = shader::attention_nv2(shape.constants(128), variant_for(shape.type));
  if (device.features.cooperative_matrix2 && allowed_extensions(device) >= 2 && !shape.masked) {
    // The compiler overlaps loads and products only within an unrolled stretch. Four steps gain
    // another 3%, but take twice as long to compile.
    multiply.full_subgroups = true;
    multiply.UNROLLED_TILES = tuned("attention.unroll", 2);
  } else {
    multiply = with_matrices(
        shader::attention_khr(shape.constants(4 * device.subgroup_size), variant_for(shape.type)),
        *matrices);
    multiply.TILE_TOKENS = 4 * matrices->m;
    multiply.UNROLLED = !device.tuning.slow_compiler;
  }
  // It reads the copy, whatever the caches hold.
  multiply.CACHE_TYPE = FLOAT32;
  multiply.WHOLE_VECTORS = true;

  const Kernel gather = shader::attention_gather(shape.constants(workgroup_size(device, 256)));
  const int64_t gathered = round_up(shape.keys, multiply.TILE_KEYS);
  const auto bytes = [&](int64_t dim) { return gathered * shape.heads * round_up(dim, 32) * 2; };
  if (bytes(shape.padded_dim()) > kGiB) return std::nullopt;
  const int64_t key_threads = shape.padded_dim() * item_bytes(shape.cache_type) / 16;
  return PromptPlan{gather,
                    multiply,
                    gathered,
                    bytes(shape.k_dim),
                    bytes(shape.v_dim),
                    ceil_div(gathered, gather.THREADS / key_threads)};
}

// Few tokens: the kernel reads the caches where they lie, and `splits` workgroups share the keys.
struct SplitPlan {
  Kernel kernel;
  int64_t groups;  // for each split
  int64_t splits;
};

// Splits the keys until `filling` workgroups fill a GPU, if each split gets `least_steps`.
inline SplitPlan split_keys(const DeviceInfo& device, Kernel kernel, int64_t groups, int64_t steps,
                            int64_t least_steps, int64_t filling) {
  int64_t wanted = std::min(tuned("attention.groups", filling) / groups,
                            steps / tuned("attention.steps", least_steps));
  if (device.tuning.few_cores) wanted = device.tuning.short_loops ? ceil_div(steps, 1024) : 1;
  const int64_t splits = tuned("attention.splits", std::max<int64_t>(wanted, 1));
  kernel.SPLIT = splits > 1;
  return {kernel, groups, splits};
}

// Plain arithmetic cannot keep up with the fastest memory, so decoding uses matrices too.
inline std::optional<SplitPlan> plan_decoding(const DeviceInfo& device, const Shape& shape) {
  const uint32_t element = shape.cache_type == BFLOAT16 ? BFLOAT16 : FLOAT16;
  const auto matrices = find_matrices(device, shape, element);
  // Larger heads would not stay in registers.
  if (!matrices || !shape.whole_vectors || !shape.short_strides || shape.padded_dim() > 128 ||
      (device.subgroup_size + 16) * (2 * shape.padded_dim() + 128) > device.max_shared_bytes) {
    return std::nullopt;
  }
  const int64_t token_units = ceil_div(shape.group, matrices->m);
  Kernel kernel =
      shader::attention_decode_khr(shape.constants(device.subgroup_size), variant_for(element));
  kernel.ROWS = ceil_div(shape.group, token_units);
  kernel.UNROLLED = !device.tuning.slow_compiler;
  kernel.BOTH_IN_FLIGHT = shape.cache_type == INT8 || shape.k_dim + shape.v_dim <= 128;
  return split_keys(device, with_matrices(kernel, *matrices),
                    shape.sequences * shape.tokens * shape.heads * token_units,
                    ceil_div(shape.keys, kernel.THREADS), 2, 1024);
}

inline SplitPlan plan_few_tokens(const DeviceInfo& device, const Shape& shape) {
  if (const auto decoding = plan_decoding(device, shape)) return *decoding;
  const bool few_cores = device.tuning.few_cores;
  const bool few_registers = device.tuning.few_registers;
  const bool codes = shape.cache_type == INT8;
  const int64_t dim = std::max(shape.k_dim, shape.v_dim);
  // A thread's share of the heads, and of their results, must stay in registers.
  const uint32_t lanes =
      std::min(std::bit_ceil(u32(ceil_div(dim, tuned("attention.items", codes ? 16 : 8)))),
               device.features.full_subgroups ? device.subgroup_size : 1);
  const int64_t items = std::max<int64_t>(ceil_div(dim, lanes), few_registers && codes ? 16 : 1);
  const int64_t token_units =
      ceil_div(shape.group,
               std::clamp<int64_t>(tuned("attention.room", few_registers ? 32 : 64) / items, 1, 4));
  const uint32_t room = std::bit_floor(u32(12 * kKiB / (round_up(shape.v_dim, 4) * 4 + 32)));
  const uint32_t teams = std::min(workgroup_size(device, few_cores ? 32 : 128) / lanes, room);
  const uint32_t units = std::min(std::bit_ceil(u32(shape.tokens * token_units)), teams);
  Kernel kernel = shader::attention(shape.constants(teams * lanes), shape.textures);
  kernel.ROWS = ceil_div(shape.group, token_units);
  kernel.LANES = lanes;
  kernel.full_subgroups = lanes > 1;
  kernel.KEYS =
      tuned("attention.keys", few_cores || few_registers || lanes == 1 || !shape.whole_vectors ? 1
                              : codes                                                          ? 4
                                                                                               : 2);
  kernel.FEW_REGISTERS = few_registers;
  kernel.WAYS = teams / units;
  return split_keys(device, kernel,
                    shape.sequences * shape.heads * ceil_div(shape.tokens * token_units, units),
                    ceil_div(shape.keys, kernel.WAYS * kernel.KEYS), 8, 512);
}

inline Kernel plan_merge(const DeviceInfo& device, const Shape& shape, int64_t splits) {
  const bool wide =
      splits * ceil_div(shape.v_dim, 4) > 1024 && device.max_shared_bytes >= 32 * kKiB;
  return shader::attention_merge(
      {.THREADS = workgroup_size(device, wide ? 1024 : 256, device.tuning.widest_group),
       .TYPE = shape.type,
       .V_DIM = shape.v_dim});
}

}  // namespace gpuops::ops::attention
