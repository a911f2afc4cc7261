// The tiled kernels of the matrix product: the tile that a device starts with, and the rivals that
// the tuner times. A kernel sums in one order whatever its tile, so they all give the same bits.
//
// A new sequence length must not compile a pipeline. So the first tile follows only the sizes that
// are a model's own: n, and m where `a` is transposed, as in a weight's gradient. The exception is
// a short m.
#pragma once

#include "ops/product/shape.h"

namespace gpuops::ops::product {

// Subgroups down and across the tile, each one's matrices down and across, and a step's depth.
struct MatrixTile {
  int64_t grid_m, grid_n, span_m, span_n, k;
};

// The tile, each thread's quads down and across, and whether shared memory holds 16 bits.
struct ThreadTile {
  int64_t m, n, k, row_quads, column_quads;
  bool narrow = false;
};

inline Kernel with_tile(Kernel kernel, const DeviceInfo& device, const Shape& shape,
                        MatrixTile tile) {
  kernel.THREADS = tile.grid_m * tile.grid_n * device.subgroup_size;
  kernel.TILE_M = tile.grid_m * tile.span_m * kernel.SHAPE_M;
  kernel.TILE_N = tile.grid_n * tile.span_n * kernel.SHAPE_N;
  kernel.TILE_K = tile.k;
  kernel.GRID_M = tile.grid_m;
  kernel.GRID_N = tile.grid_n;
  kernel.RUN = shape.packing.run(kernel.TILE_N * kernel.TILE_K / kernel.THREADS);
  return kernel;
}

inline Kernel with_tile(Kernel kernel, const DeviceInfo& /*device*/, const Shape& /*shape*/,
                        ThreadTile tile) {
  kernel.THREADS = tile.m * tile.n / (16 * tile.row_quads * tile.column_quads);
  kernel.TILE_M = tile.m;
  kernel.TILE_N = tile.n;
  kernel.TILE_K = tile.k;
  kernel.ROW_QUADS = tile.row_quads;
  kernel.COLUMN_QUADS = tile.column_quads;
  kernel.NARROW = tile.narrow;
  return kernel;
}

// NVIDIA's workgroup-wide matrices are slower here on Hopper, so there is no kernel for them.
inline Kernel plan_khr(const DeviceInfo& device, const Shape& shape, Operands operands) {
  const vulkan::Tuning& tuning = device.tuning;
  const MatrixShape matrices = operands.matrices;
  // Steps of a whole cache line are a quarter faster.
  const int64_t step = device.max_shared_bytes >= 40 * kKiB && !tuning.few_registers ? 64 : 32;
  MatrixTile tile{2, 2, 4, 4, step};
  if (shape.has_narrow_n()) {
    tile = {4, 1, 1, kNarrowSide / matrices.n, step};
  } else if (shape.has_narrow_m()) {
    tile = {1, 4, kNarrowSide / matrices.m, 1, step};
  } else if (shape.has_short_m() && !tuning.slow_compiler && !tuning.few_registers) {
    tile = {1, 4, kShortSide / matrices.m, 1, shape.is_packed() ? step : 2 * step};
  } else if (tuning.few_registers && device.max_threads >= 16 * device.subgroup_size) {
    // Four times the subgroups, each with a quarter of the sums and of the fetches.
    tile = {4, 4, 2, 2, step};
  } else if (tuning.slow_compiler || device.max_shared_bytes < 24 * kKiB) {
    tile = {2, 2, 2, 2, step};
  } else if (shape.wastes(int64_t{8} * matrices.n)) {
    tile.span_n = 2;
  }
  const Kernel kernel =
      shader::matmul_khr({.TYPE = shape.type, .SCALED = operands.element != shape.type},
                         variant_for(operands.element));
  return with_tile(with_matrices(kernel, matrices), device, shape, tile);
}

inline Kernel plan_portable(const DeviceInfo& device, const Shape& shape) {
  const vulkan::Tuning& tuning = device.tuning;
  ThreadTile tile{128, 128, 16, 2, 2};
  const int64_t narrow_step = tuning.few_registers ? 16 : 32;
  if (shape.has_narrow_n()) {
    tile = {64, kNarrowSide, narrow_step, 1, 1};
  } else if (shape.has_narrow_m()) {
    tile = {kNarrowSide, 64, narrow_step, 1, 1};
  } else if (shape.has_short_m()) {
    tile = {kShortSide, 64, narrow_step, 1, 1};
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
  if (tuning.slow_compiler) tile.k = 8;
  return with_tile(shader::matmul({.TYPE = shape.type}), device, shape, tile);
}

inline Kernel plan_dots(const DeviceInfo& device, const Shape& shape) {
  const bool small = device.tuning.few_registers || device.tuning.slow_compiler;
  const Kernel kernel =
      shader::matmul_dots({.TYPE = shape.type, .RUN = 16, .BLOCK = shape.packing.integer_block});
  return with_tile(kernel, device, shape,
                   shape.has_short_m() ? ThreadTile{kShortSide, 64, 64, 1, 1}
                   : small             ? ThreadTile{64, 32, 64, 1, 1}
                                       : ThreadTile{64, 64, 64, 2, 1});
}

// As the shaders declare it.
inline int64_t shared_bytes(const Kernel& kernel) {
  const int64_t sides = kernel.TILE_M + kernel.TILE_N;
  const int64_t depth = kernel.TILE_K;
  if (uses_dots(kernel)) return (sides + 2) * (depth + depth / kernel.BLOCK * 8);
  const int64_t windows =
      kernel.WINDOWED ? 16 * std::max<int64_t>(kernel.TILE_M, depth) + 4 * sides : 0;
  if (!uses_matrices(kernel)) return (sides * depth + 64) * (kernel.NARROW ? 2 : 4) + windows;
  const int64_t lines = (kernel.A_ALONG_K ? u32(kernel.TILE_M) : depth) +
                        (kernel.B_ALONG_K ? u32(kernel.TILE_N) : depth);
  const int64_t sums = int64_t{4} * kernel.GRID_M * kernel.SHAPE_M * (kernel.TILE_N + 8);
  return std::max(2 * sides * depth + 16 * lines, sums) + 4 * sides + windows;
}

// `first`, and then the same kernel with the other tiles that the device can run.
inline std::vector<Kernel> rivals_of(const Kernel& first, const DeviceInfo& device,
                                     const Shape& shape) {
  std::vector<Kernel> rivals{first};
  const auto add = [&]<class Tile>(std::initializer_list<Tile> tiles) {
    for (const Tile& tile : tiles) {
      const Kernel rival = with_tile(first, device, shape, tile);
      const bool decodes = !uses_matrices(rival) || !shape.is_packed() || rival.RUN >= 8;
      if (decodes && rival.THREADS <= device.max_threads &&
          shared_bytes(rival) <= device.max_shared_bytes &&
          rival.specialization().constants != first.specialization().constants) {
        rivals.push_back(rival);
      }
    }
  };
  using Matrices = std::initializer_list<MatrixTile>;
  using Threads = std::initializer_list<ThreadTile>;
  if (shape.has_short_m()) return rivals;
  if (uses_dots(first)) {
    add(Threads{{64, 64, 64, 2, 1}, {64, 64, 128, 2, 1}, {128, 64, 64, 2, 1}, {128, 64, 64, 2, 2}});
  } else if (!uses_matrices(first)) {
    if (shape.is_narrow()) return rivals;
    add(Threads{
        {128, 128, 32, 2, 2}, {128, 128, 16, 2, 2}, {128, 64, 16, 2, 2}, {64, 64, 16, 2, 1}});
    if (shape.type != FLOAT32 && !shape.is_packed()) add(Threads{{128, 128, 32, 2, 2, true}});
  } else if (shape.has_narrow_n()) {
    const int64_t span = kNarrowSide / first.SHAPE_N;
    add(Matrices{{4, 1, 1, span, 64}, {4, 1, 2, span, 128}});
  } else if (shape.has_narrow_m()) {
    const int64_t span = kNarrowSide / first.SHAPE_M;
    add(Matrices{{1, 4, span, 1, 64}, {1, 4, span, 2, 128}});
  } else {
    add(Matrices{
        {2, 2, 4, 4, 64}, {2, 2, 4, 4, 32}, {2, 2, 4, 2, 64}, {2, 2, 2, 2, 64}, {4, 2, 2, 4, 64}});
  }
  return rivals;
}

}  // namespace gpuops::ops::product
