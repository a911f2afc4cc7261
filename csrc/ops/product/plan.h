// Chooses the matrix product's kernel. See shaders/product/matmul.glsl.
//
// A new sequence length must not compile a pipeline. So a tile's shape follows only the sizes that
// are a model's own: n, and m where `a` is transposed, as in a weight's gradient. The number of
// splits, which is no constant of a pipeline, fits the work to the GPU.
#pragma once

#include "ops/planning.h"
#include "shaders/product/parameters.h"

namespace gpuops::ops::product {

namespace shader = shaders::product;
using Kernel = vulkan::Kernel<shader::Parameters, shader::Constants>;

constexpr int64_t kFewRows = 8;
constexpr int64_t kFewPackedRows = 16;
constexpr int64_t kNarrowSide = 16;

// How a weight's format lays it out. See shaders/formats/formats.h.
struct Packing {
  uint32_t format = FLOATS;
  int64_t longest_run = 4;  // that its decoder takes
  int64_t group = 4;
  int64_t band = 1;

  int64_t run(int64_t most) const { return std::min({most, longest_run, group & -group}); }
};

struct Shape {
  uint32_t type;
  int64_t m;
  int64_t n;
  int64_t k;
  bool a_along_k = true;
  bool b_along_k = true;
  bool batched = false;  // as in attention, where n is a length too
  int64_t batches = 1;   // or groups
  uint32_t grouping = shader::UNGROUPED;
  Packing packing;  // of b

  bool is_packed() const { return packing.format != FLOATS; }
  bool has_few_rows() const {
    return is_packed() ? m <= kFewPackedRows && b_along_k && packing.run(8) == 8
                       : m <= kFewRows && a_along_k;
  }
  bool has_narrow_n() const { return !batched && !is_packed() && n <= 2 * kNarrowSide; }
  bool has_narrow_m() const {
    return !batched && !a_along_k && m <= 2 * kNarrowSide && !has_narrow_n();
  }
  // Whether tiles of this width would waste a fifth of their columns, and half as wide ones not.
  bool wastes(int64_t width) const {
    return !batched && 5 * round_up(n, width / 2) <= 4 * round_up(n, width);
  }
};

struct Plan {
  Kernel kernel;
  int64_t splits;
  int64_t split_k;  // each workgroup's share of k
};

inline bool uses_matrices(const Kernel& kernel) {
  return kernel.shader == shader::matmul_khr.name;
}

inline int64_t count_tiles(const Kernel& kernel, const Shape& shape) {
  const int64_t columns = ceil_div(shape.n, kernel.TILE_N);
  return shape.grouping == shader::GROUPED_ROWS
             ? (shape.m / kernel.TILE_M + shape.batches + 1) * columns
             : shape.batches * ceil_div(shape.m, kernel.TILE_M) * columns;
}

// The threads that share a sum.
inline int64_t row_lanes(const Shape& shape, int64_t threads, int64_t step_items) {
  const int64_t steps = ceil_div(shape.k, step_items);
  if (shape.is_packed()) {
    // A lane takes two steps, unless that would leave a GPU too few threads.
    const bool ample = steps > threads / 2 || shape.n >= (shape.m > 1 ? 4096 : 32768);
    const int64_t busy = ample ? steps / 2 : steps;
    return std::clamp<int64_t>(std::bit_floor(u32(busy)), 4, threads);
  }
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
  const int64_t rows = shape.m <= 1 ? 1 : shape.m <= 4 || shape.is_packed() ? 4 : kFewRows;
  // A step is unrolled, and holds its loads in registers.
  const bool short_steps = rows > 1 && (tuning.few_registers || tuning.slow_compiler);
  const int64_t run = shape.packing.run(short_steps ? 8 : tuning.few_registers ? 16 : 32);
  const int64_t step_items = shape.is_packed() ? run : 16 / item_bytes(shape.type);
  const int64_t lanes = row_lanes(shape, threads, step_items);
  const int64_t abreast = shape.b_along_k ? 1 : threads / lanes;
  const bool shuffles = device.features.full_subgroups && threads % device.subgroup_size == 0;
  Kernel kernel = shader::matmul_rows(
      {.THREADS = threads,
       .TYPE = shape.type,
       .TILE_M = rows,
       .TILE_N = 4 * threads / lanes,
       .TILE_K = lanes * step_items,
       .RUN = run,
       .SHUFFLED = shuffles ? std::clamp<int64_t>(device.subgroup_size / abreast, 1, lanes) : 1});
  kernel.full_subgroups = kernel.SHUFFLED > 1;
  return kernel;
}

// NVIDIA's workgroup-wide matrices are slower here on Hopper, so there is no kernel for them.
inline Kernel plan_khr(const DeviceInfo& device, const Shape& shape, MatrixShape matrices) {
  const vulkan::Tuning& tuning = device.tuning;
  // Subgroups down and across the tile, and each one's matrices down and across.
  struct {
    int64_t grid_m, grid_n, span_m, span_n;
  } tile{2, 2, 4, 4};
  // Steps of a whole cache line are a quarter faster.
  const int64_t step = device.max_shared_bytes >= 40 * kKiB && !tuning.few_registers ? 64 : 32;
  if (shape.has_narrow_n()) {
    tile = {4, 1, 1, kNarrowSide / matrices.n};
  } else if (shape.has_narrow_m()) {
    tile = {1, 4, kNarrowSide / matrices.m, 1};
  } else if (tuning.few_registers && device.max_threads >= 16 * device.subgroup_size) {
    // Four times the subgroups, each with a quarter of the sums and of the fetches.
    tile = {4, 4, 2, 2};
  } else if (tuning.slow_compiler || device.max_shared_bytes < 24 * kKiB) {
    tile = {2, 2, 2, 2};
  } else if (shape.wastes(int64_t{8} * matrices.n)) {
    tile.span_n = 2;
  }
  Kernel kernel =
      with_matrices(shader::matmul_khr({.THREADS = tile.grid_m * tile.grid_n * device.subgroup_size,
                                        .TYPE = shape.type,
                                        .TILE_M = tile.grid_m * tile.span_m * matrices.m,
                                        .TILE_N = tile.grid_n * tile.span_n * matrices.n,
                                        .TILE_K = step,
                                        .GRID_M = tile.grid_m,
                                        .GRID_N = tile.grid_n},
                                       variant_for(shape.type)),
                    matrices);
  kernel.RUN = shape.packing.run(kernel.TILE_N * kernel.TILE_K / kernel.THREADS);
  return kernel;
}

inline Kernel plan_portable(const DeviceInfo& device, const Shape& shape) {
  const vulkan::Tuning& tuning = device.tuning;
  // The tile, and each thread's quads down and across.
  struct {
    int64_t m, n, k, row_quads, column_quads;
  } tile{128, 128, 16, 2, 2};
  const int64_t narrow_step = tuning.few_registers ? 16 : 32;
  if (shape.has_narrow_n()) {
    tile = {64, kNarrowSide, narrow_step, 1, 1};
  } else if (shape.has_narrow_m()) {
    tile = {kNarrowSide, 64, narrow_step, 1, 1};
  } else if (tuning.few_registers) {
    tile = {64, 64, 16, 2, 1};
  } else if (tuning.slow_compiler || device.max_threads < 256 ||
             device.max_shared_bytes < 32 * kKiB) {
    tile = {64, 64, 16, 2, 2};
  } else if (shape.wastes(tile.n)) {
    tile.n = 64;
  } else if (device.subgroup_size <= 32 && device.max_shared_bytes >= 40 * kKiB) {
    // With wider subgroups, a core that has room for one such workgroup would have too few.
    tile.k = 32;
  }
  tile = {tuned("matmul.m", tile.m), tuned("matmul.n", tile.n), tuning.slow_compiler ? 8 : tile.k,
          tile.row_quads, tile.column_quads};
  return shader::matmul({.THREADS = tile.m * tile.n / (16 * tile.row_quads * tile.column_quads),
                         .TYPE = shape.type,
                         .TILE_M = tile.m,
                         .TILE_N = tile.n,
                         .TILE_K = tile.k,
                         .ROW_QUADS = tile.row_quads,
                         .COLUMN_QUADS = tile.column_quads});
}

inline Kernel plan_kernel(const DeviceInfo& device, const Shape& shape) {
  const auto matrices = matrices_of(device, shape.type);
  Kernel kernel = shape.has_few_rows() ? plan_rows(device, shape)
                  : matrices && tuned("matmul.extensions", 1) > 0 &&
                          (!shape.is_packed() || shape.packing.run(8) == 8)
                      ? plan_khr(device, shape, *matrices)
                      : plan_portable(device, shape);
  kernel.FORMAT = shape.packing.format;
  kernel.GROUP = shape.packing.group;
  kernel.BAND = shape.packing.band;
  kernel.GROUPING = shape.grouping;
  kernel.A_ALONG_K = shape.a_along_k;
  kernel.B_ALONG_K = shape.b_along_k;
  return kernel;
}

// Several workgroups may share a tile's sum, where whole tiles would leave cores idle. This finds
// the quickest number for a large GPU. On a smaller one, a product that it splits costs a little.
inline int64_t quickest_splits(const Kernel& kernel, const Shape& shape) {
  // Vulkan does not say how many cores there are. Times are one core's, in nanoseconds.
  constexpr int64_t kCores = 132;
  constexpr double kByteTime = 0.04;
  constexpr double kDispatchTime = 3000;
  constexpr double kLoadTime = 600;
  const double product_time = uses_matrices(kernel) ? 0.0007 : 0.0055;

  const int64_t tiles = count_tiles(kernel, shape);
  const int64_t steps = ceil_div(shape.k, kernel.TILE_K);
  if (tiles >= 8 * kCores) return 1;
  const auto rows = static_cast<double>(std::min<int64_t>(kernel.TILE_M, shape.m));
  const double sums = rows * kernel.TILE_N;
  const double line_bytes = (rows + kernel.TILE_N) * static_cast<double>(item_bytes(shape.type));
  const double step_time =
      kernel.TILE_K * std::max(sums * product_time, line_bytes * kByteTime / 2);
  const auto time_of = [&](int64_t splits) {
    const auto turns = static_cast<double>(ceil_div(tiles * splits, kCores));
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
  int64_t splits = device.tuning.few_cores || (shape.is_packed() && shape.has_few_rows())
                       ? 1
                       : quickest_splits(kernel, shape);
  if (device.tuning.short_loops) splits = std::max(splits, ceil_div(k, 65536));
  splits = shape.grouping == shader::UNGROUPED ? tuned("matmul.splits", splits) : 1;
  const int64_t split_k = round_up(ceil_div(k, splits), kernel.TILE_K);
  // Elsewhere k or the batch may be a length.
  kernel.ONE_LAYER = shape.has_few_rows() && shape.b_along_k && !shape.batched && split_k >= k &&
                     shape.batches == 1 && shape.grouping == shader::UNGROUPED;
  return {kernel, ceil_div(k, split_k), split_k};
}

}  // namespace gpuops::ops::product
