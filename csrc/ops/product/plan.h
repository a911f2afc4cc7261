// Chooses the matrix product's kernel. See shaders/product/matmul.glsl.
#pragma once

#include "ops/product/tiles.h"

namespace gpuops::ops::product {

struct Plan {
  Kernel kernel;
  int64_t splits;
  int64_t split_k;  // each workgroup's share of k
};

inline int64_t count_tiles(const Kernel& kernel, const Shape& shape) {
  const int64_t columns = ceil_div(shape.n, kernel.TILE_N);
  return shape.grouping == shader::GROUPED_ROWS
             ? (shape.m / kernel.TILE_M + shape.batches + 1) * columns
             : shape.batches * ceil_div(shape.m, kernel.TILE_M) * columns;
}

// The threads that share a sum.
inline int64_t row_lanes(const Shape& shape, int64_t threads, int64_t step_items) {
  const int64_t steps = ceil_div(shape.k, step_items);
  // Along k, each lane should have two steps. Across it, a line's eight quads fill a cache line.
  // One row with enough columns to fill a GPU gives a lane twice the steps.
  const bool is_wide = !shape.batched && shape.m == 1 && shape.n > 2 * shape.k;
  return !shape.b_along_k       ? threads / 8
         : steps >= 2 * threads ? threads / (is_wide ? 2 : 1)
         : steps >= threads / 4 ? threads / 4
                                : threads / 16;
}

inline Kernel plan_rows(const DeviceInfo& device, const Shape& shape) {
  const vulkan::Tuning& tuning = device.tuning;
  const int64_t threads = tuning.few_cores ? 32 : 128;
  const int64_t rows = shape.m <= 1 ? 1 : shape.m <= 4 ? 4 : kFewRows;
  const int64_t step_items = 16 / item_bytes(shape.type);
  const int64_t lanes = row_lanes(shape, threads, step_items);
  const int64_t abreast = shape.b_along_k ? 1 : threads / lanes;
  const bool shuffles = device.features.full_subgroups && threads % device.subgroup_size == 0;
  Kernel kernel = shader::matmul_rows(
      {.THREADS = threads,
       .TYPE = shape.type,
       .TILE_M = rows,
       .TILE_N = 4 * threads / lanes,
       .TILE_K = lanes * step_items,
       .SHUFFLED = shuffles ? std::clamp<int64_t>(device.subgroup_size / abreast, 1, lanes) : 1});
  kernel.full_subgroups = kernel.SHUFFLED > 1;
  return kernel;
}

inline Kernel plan_tiles(const DeviceInfo& device, const Shape& shape) {
  const auto operands =
      tuned("matmul.extensions", 1) > 0 ? operands_for(device, shape.type) : std::nullopt;
  // An indexed product would need the ranges of matrices that no row has chosen.
  const bool gains =
      operands && (operands->element == shape.type || shape.grouping != shader::INDEXED);
  if (gains && (!shape.is_packed() || shape.packing.run(8) == 8))
    return plan_khr(device, shape, *operands);
  if (has_quick_dots(device) && shape.may_quantize_a && shape.packing.integer_block != 0 &&
      shape.type != FLOAT32 && shape.b_along_k) {
    return plan_dots(device, shape);
  }
  return plan_portable(device, shape);
}

inline Kernel plan_kernel(const DeviceInfo& device, const Shape& shape) {
  Kernel kernel = shape.has_few_rows() && !prefers_matrices(device, shape)
                      ? plan_rows(device, shape)
                      : plan_tiles(device, shape);
  kernel.FORMAT = shape.packing.format;
  kernel.GROUP = shape.packing.group;
  kernel.BAND = shape.packing.band;
  kernel.GROUPING = shape.grouping;
  kernel.A_ALONG_K = shape.a_along_k;
  kernel.B_ALONG_K = shape.b_along_k;
  kernel.WINDOWED = shape.windowed;
  return kernel;
}

// For a SCALED kernel.
inline Kernel plan_ranges(const DeviceInfo& device, const Kernel& product) {
  const uint32_t threads = workgroup_size(device, 256, device.tuning.widest_group);
  return shader::matmul_ranges({.THREADS = threads,
                                .TYPE = BFLOAT16,
                                .TILE_M = threads / shader::RANGE_LANES,
                                .TILE_N = 8 * shader::RANGE_LANES,
                                .GROUPING = product.GROUPING,
                                .A_ALONG_K = product.A_ALONG_K,
                                .B_ALONG_K = product.B_ALONG_K,
                                .ALIGNED = product.ALIGNED,
                                .ADAPTED = product.ADAPTED,
                                .WINDOWED = product.WINDOWED,
                                .FORMAT = product.FORMAT,
                                .RUN = 8,
                                .GROUP = product.GROUP,
                                .BAND = product.BAND});
}

// Several workgroups may share a tile's sum, where whole tiles would leave cores idle. The number
// is no constant of a pipeline. It changes the bits, so it is worked out, and never timed.
inline int64_t quickest_splits(const Kernel& kernel, const Shape& shape, int64_t cores) {
  // Times are one core's, in nanoseconds.
  constexpr double kByteTime = 0.04;
  constexpr double kDispatchTime = 3000;
  constexpr double kLoadTime = 600;
  const double product_time = uses_matrices(kernel) ? 0.0007 : uses_dots(kernel) ? 0.003 : 0.0055;

  const int64_t tiles = count_tiles(kernel, shape) + shape.tiles_beside;
  const int64_t steps = ceil_div(shape.k, kernel.TILE_K);
  if (tiles >= 8 * cores) return 1;
  const auto rows = static_cast<double>(std::min<int64_t>(kernel.TILE_M, shape.m));
  const double sums = rows * kernel.TILE_N;
  const double line_bytes = (rows + kernel.TILE_N) * static_cast<double>(item_bytes(shape.type));
  const double step_time =
      kernel.TILE_K * std::max(sums * product_time, line_bytes * kByteTime / 2);
  const auto time_of = [&](int64_t splits) {
    const auto turns = static_cast<double>(ceil_div(tiles * splits, cores));
    // A core's workgroups hide each other's waits.
    const double each_step = std::max(turns * step_time, step_time + kLoadTime);
    const double summing = splits > 1 ? kDispatchTime + turns * sums * 8 * kByteTime : 0;
    return static_cast<double>(ceil_div(steps, splits)) * each_step + summing;
  };
  int64_t best = 1;
  double best_time = time_of(1);
  for (int64_t splits = 2; splits <= std::min<int64_t>(steps / 2, 256); splits += 1 + splits / 8) {
    const double time = time_of(splits);
    if (time < 0.95 * best_time) std::tie(best, best_time) = std::pair(splits, time);
  }
  return best;
}

inline Plan plan(const DeviceInfo& device, const Shape& shape) {
  Kernel kernel = plan_kernel(device, shape);
  const int64_t k = std::max<int64_t>(shape.k, 1);
  int64_t splits = device.tuning.few_cores ? 1 : quickest_splits(kernel, shape, device.cores);
  if (device.tuning.short_loops) splits = std::max(splits, ceil_div(k, 65536));
  splits = shape.grouping == shader::UNGROUPED ? tuned("matmul.splits", splits) : 1;
  const int64_t split_k = round_up(ceil_div(k, splits), kernel.TILE_K);
  // Elsewhere k or the batch may be a length.
  kernel.ONE_LAYER = uses_rows(kernel) && shape.b_along_k && !shape.batched && split_k >= k &&
                     shape.batches == 1 && shape.grouping == shader::UNGROUPED;
  return {kernel, ceil_div(k, split_k), split_k};
}

}  // namespace gpuops::ops::product
