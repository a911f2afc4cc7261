// Chooses scaled_dot_product_attention's kernels. See shaders/sdpa/tiles.glsl.
#pragma once

#include "ops/planning.h"
#include "shaders/sdpa/attention_one_query.comp"
#include "shaders/sdpa/parameters.h"

namespace gpuops::ops::sdpa {

namespace shader = shaders::sdpa;
namespace one_query = shaders::one_query;
using Kernel = vulkan::Kernel<shader::Parameters, shader::Constants>;

constexpr int64_t kLargestHead = 256;

struct Shape {
  uint32_t type;
  uint32_t mask_type;
  int64_t sequences;
  int64_t heads;  // of the keys
  int64_t group;  // query heads for each
  int64_t queries;
  int64_t keys;
  int64_t k_dim;
  int64_t v_dim;
  bool dropout;

  int64_t query_heads() const { return heads * group; }
  int64_t dim() const { return std::max(k_dim, v_dim); }
};

// Cuts a head, padded to a multiple of `unit`, into the fewest equal slices of at most `widest`.
inline void slice_head(Kernel& kernel, int64_t dim, int64_t unit, int64_t widest) {
  const int64_t slices = ceil_div(round_up(dim, unit), widest);
  kernel.SLICE = round_up(ceil_div(dim, slices), unit);
  kernel.DIM = slices * kernel.SLICE;
}

inline std::optional<Kernel> plan_matrices(const DeviceInfo& device, const Shape& shape,
                                           const shader::Constants& constants) {
  // A subgroup keeps whole heads in registers. 1 allows KHR matrices, and 2 NVIDIA's conversions.
  const bool suited = !device.tuning.slow_matrices && !device.tuning.few_registers;
  const int64_t extensions = tuned("sdpa.extensions", suited ? 2 : 0);
  const auto matrices = matrices_of(device, shape.type);
  if (extensions == 0 || !matrices || matrices->n != matrices->k ||
      matrices->m * matrices->n > 8 * device.subgroup_size || matrices->m > device.subgroup_size) {
    return std::nullopt;
  }
  const bool converts = device.features.cooperative_matrix2 && extensions >= 2;
  const bool forward = constants.PASS == shader::FORWARD;
  const int64_t dim = round_up(shape.dim(), 32);
  // AMD's operands take twice the registers of NVIDIA's.
  if (!converts && !forward && dim > 128) return std::nullopt;

  const std::string_view converting = shape.type == FLOAT16 ? "nv2_float16" : "nv2_bfloat16";
  Kernel kernel = with_matrices(
      shader::attention_tiles_khr(constants, converts ? converting : variant_for(shape.type)),
      *matrices);
  const int64_t subgroups = tuned("sdpa.subgroups", 4);
  kernel.THREADS = subgroups * device.subgroup_size;
  kernel.LOCKSTEP = device.tuning.few_cores;
  kernel.SPAN = tuned("sdpa.span", 1);
  kernel.TILE = subgroups * kernel.SPAN * matrices->m;
  const bool two_results = constants.PASS == shader::KEY_GRADIENTS;
  kernel.STEP = tuned("sdpa.step", two_results && dim <= 64 && kernel.THREADS >= 64 ? 64 : 32);
  const int64_t block = forward ? u32(kernel.STEP) : dim <= 64 ? 32 : 16;
  kernel.BLOCK = tuned("sdpa.block", device.tuning.slow_compiler ? matrices->n : block);
  kernel.PREFETCH = tuned("sdpa.prefetch", dim <= (converts ? 128 : 64)) != 0;
  const bool crowded = dim > (converts ? 128 : 64);
  slice_head(kernel, dim, 32, tuned("sdpa.slice", two_results && crowded ? 64 : 128));
  if (int64_t{64} * (2 * kernel.DIM + 16) + 12 * kKiB > device.max_shared_bytes)
    return std::nullopt;
  return kernel;
}

inline Kernel plan_portable(const DeviceInfo& device, const Shape& shape,
                            const shader::Constants& constants) {
  const vulkan::Tuning& tuning = device.tuning;
  const bool roomy = device.max_threads >= 256 && device.max_shared_bytes >= 40 * kKiB &&
                     !tuning.few_registers && !tuning.slow_compiler;
  const int64_t dim = round_up(shape.dim(), 32);
  const int64_t results = constants.PASS == shader::KEY_GRADIENTS ? 2 : 1;
  Kernel kernel = shader::attention_tiles(constants);
  kernel.STEP = tuned("sdpa.step", roomy && dim % 64 == 0 ? 64 : 32);
  kernel.TILE = tuned("sdpa.tile", roomy ? 64 : 32);
  // More rows spare shared memory, as far as their results fit the registers.
  const int64_t room = !tuning.few_registers ? 128 : shape.dropout ? 16 : 32;
  const int64_t row_words = results * dim / kernel.STEP * 4;
  const bool wide_gradients = shape.type == FLOAT32 && constants.PASS != shader::FORWARD;
  const bool fits_eight = roomy && kernel.STEP == 64 && row_words <= (wide_gradients ? 4 : 8);
  const int64_t rows = tuned("sdpa.rows", tuning.few_registers ? room / 16 : fits_eight ? 8 : 4);
  kernel.THREADS = kernel.TILE / rows * kernel.STEP / 4;
  kernel.UNROLLED_QUADS = tuned("sdpa.unroll", roomy ? 4 : 1);
  slice_head(kernel, dim, kernel.STEP,
             tuned("sdpa.slice", room / (4 * results * rows) * kernel.STEP));
  return kernel;
}

struct TilePlan {
  Kernel kernel;
  int64_t own_rows;
  int64_t other_rows;
  int64_t tiles;  // of one head
  int64_t groups;
  int64_t band;
  double flops;
  int64_t iterations;  // bounds those of all a thread's loops
};

inline TilePlan plan_tiles(const DeviceInfo& device, const Shape& shape, uint32_t pass) {
  const shader::Constants constants{.TYPE = shape.type,
                                    .PASS = pass,
                                    .K_DIM = shape.k_dim,
                                    .V_DIM = shape.v_dim,
                                    .MASK_TYPE = shape.mask_type,
                                    .DROPOUT = shape.dropout};
  const auto on_matrices = plan_matrices(device, shape, constants);
  const Kernel kernel = on_matrices ? *on_matrices : plan_portable(device, shape, constants);
  const bool owns_keys = pass == shader::KEY_GRADIENTS;
  const int64_t own_rows = owns_keys ? shape.keys : shape.queries;
  const int64_t other_rows = owns_keys ? shape.queries : shape.keys;
  const int64_t heads = shape.sequences * (owns_keys ? shape.heads : shape.query_heads());
  const int64_t tiles = ceil_div(own_rows, kernel.TILE);
  const int64_t groups = heads * tiles * (kernel.DIM / kernel.SLICE);
  const int64_t steps =
      ceil_div(std::max<int64_t>(other_rows, 1), kernel.STEP) * (owns_keys ? shape.group : 1);
  const int64_t columns =
      (pass == shader::FORWARD ? 1 : 2) * kernel.DIM + (owns_keys ? 2 : 1) * kernel.SLICE;
  // About what a head adds to the rows that running workgroups read.
  const int64_t head_bytes =
      steps * kernel.STEP * 2 * kernel.DIM * item_bytes(shape.type) / (owns_keys ? 1 : shape.group);
  const int64_t bands = ceil_div(heads * (head_bytes + 1), tuned("sdpa.band_bytes", 24 * kMiB));
  return {.kernel = kernel,
          .own_rows = own_rows,
          .other_rows = other_rows,
          .tiles = tiles,
          .groups = groups,
          .band = ceil_div(heads, std::max<int64_t>(bands, 1)),
          .flops = static_cast<double>(groups) * static_cast<double>(steps) *
                   static_cast<double>(2 * columns * kernel.TILE * kernel.STEP),
          .iterations = steps * (columns / 3 + 8)};
}

inline Kernel plan_mask_ranges(const DeviceInfo& device, const Kernel& tiled) {
  return shader::attention_mask_ranges(
      {.THREADS = workgroup_size(device, 512, device.tuning.widest_group),
       .MASK_TYPE = tiled.MASK_TYPE,
       .TILE = tiled.TILE});
}

struct OneQueryPlan {
  vulkan::Kernel<one_query::Parameters, one_query::Constants> kernel;
  int64_t groups;
  int64_t splits;
};

inline OneQueryPlan plan_one_query(const DeviceInfo& device, const Shape& shape) {
  const vulkan::Tuning& tuning = device.tuning;
  const int64_t lanes = std::bit_ceil(u32(ceil_div(shape.dim() * item_bytes(shape.type), 16)));
  const int64_t all_rows = shape.sequences * shape.query_heads();
  // Query heads share their reads only where enough workgroups remain to fill a GPU.
  int64_t rows = std::min(lanes, tuned("sdpa.shared_heads", all_rows < 256         ? 1
                                                            : tuning.few_registers ? 2
                                                                                   : 4));
  while (shape.group % rows != 0) --rows;
  // A thread's share of the shared memory is at most this.
  const int64_t thread_bytes = 16 * std::max<int64_t>(rows, 2) + (24 + 16 * rows) / lanes + 1;
  const int64_t most = std::min<int64_t>(
      tuning.widest_group, std::bit_floor(u32(device.max_shared_bytes / thread_bytes)));
  const uint32_t threads =
      workgroup_size(device, tuned("sdpa.threads", all_rows < 256 ? 512 : 128), most);
  const int64_t steps = ceil_div(shape.keys, threads / lanes * one_query::TEAM_KEYS);
  // Merging costs a dispatch, which is about as long as four steps.
  int64_t wanted = steps <= 4 ? 1 : std::min(steps / 2, 512 * 256 / threads * rows / all_rows);
  if (tuning.few_cores) wanted = tuning.short_loops ? ceil_div(steps, 256) : 1;
  const int64_t splits = tuned("sdpa.splits", std::max<int64_t>(wanted, 1));
  return {one_query::attention_one_query({.THREADS = threads,
                                          .TYPE = shape.type,
                                          .K_DIM = shape.k_dim,
                                          .V_DIM = shape.v_dim,
                                          .MASK_TYPE = shape.mask_type,
                                          .QUERY_HEADS = shape.query_heads(),
                                          .GROUP = shape.group,
                                          .ROWS = rows,
                                          .LANES = lanes}),
          all_rows / rows * splits, splits};
}

}  // namespace gpuops::ops::sdpa
