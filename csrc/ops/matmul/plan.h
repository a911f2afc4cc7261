// Chooses the matrix product's kernel. See shaders/matmul/matmul.glsl.
#pragma once

#include "ops/planning.h"
#include "shaders/matmul/parameters.h"

namespace gpuops::ops::matmul {

namespace shader = shaders::matmul;
using Kernel = vulkan::Kernel<shader::Parameters, shader::Constants>;

struct Shape {
  uint32_t type;
  int64_t m;
  int64_t n;
  int64_t k;
};

struct Plan {
  Kernel kernel;
  int64_t tiles;
  int64_t split_k;  // each workgroup's share of k
};

// NVIDIA's workgroup-wide matrices are slower here on Hopper, so there is no kernel for them.
inline Kernel plan_kernel(const DeviceInfo& device, const Shape& shape) {
  const vulkan::Tuning& tuning = device.tuning;
  const auto matrices = matrices_of(device, shape.type);
  if (matrices && tuned("matmul.extensions", 1) > 0) {
    const uint32_t across = tuning.slow_compiler || device.max_shared_bytes < 24 * kKiB ? 4 : 8;
    // Steps of a whole cache line are a quarter faster.
    Kernel kernel = shader::matmul_khr(
        {.THREADS = 4 * device.subgroup_size,
         .TYPE = shape.type,
         .TILE_M = across * matrices->m,
         .TILE_N = across * matrices->n,
         .TILE_K = tuned("matmul.k", device.max_shared_bytes >= 40 * kKiB ? 64 : 32)},
        variant_for(shape.type));
    if (tuning.few_registers && device.max_threads >= 16 * device.subgroup_size) {
      // Four times the subgroups, each with a quarter of the sums and of the fetches.
      kernel.THREADS = 16 * device.subgroup_size;
      kernel.GRID_M = 4;
      kernel.GRID_N = 4;
      kernel.TILE_M = 8 * matrices->m;
      kernel.TILE_N = 8 * matrices->n;
      kernel.TILE_K = 32;
    }
    kernel.WHOLE_TILES = shape.k > 0 && shape.m % kernel.TILE_M == 0 &&
                         shape.n % kernel.TILE_N == 0 && shape.k % kernel.TILE_K == 0;
    return with_matrices(kernel, *matrices);
  }
  const bool roomy = device.max_threads >= 256 && device.max_shared_bytes >= 32 * kKiB;
  const int64_t side =
      tuned("matmul.side", roomy && !tuning.slow_compiler && !tuning.few_registers ? 128 : 64);
  const int64_t quads = tuning.few_registers && side == 64 ? 1 : 2;
  const bool short_steps =
      tuning.slow_compiler && side == 64 && quads == 2 && (!tuning.short_loops || shape.k <= 65536);
  return shader::matmul({.THREADS = side * side / (32 * quads),
                         .TYPE = shape.type,
                         .TILE_M = side,
                         .TILE_N = side,
                         .TILE_K = short_steps ? 8 : 16,
                         .COLUMN_QUADS = quads});
}

inline Plan plan(const DeviceInfo& device, const Shape& shape) {
  const Kernel kernel = plan_kernel(device, shape);
  const int64_t tiles = ceil_div(shape.m, kernel.TILE_M) * ceil_div(shape.n, kernel.TILE_N);
  // A small result has too few tiles to fill a GPU, so several workgroups share each one's sum.
  const int64_t wanted = device.tuning.few_cores || tiles >= 256 ? 1 : 512 / tiles;
  const int64_t splits =
      tuned("matmul.splits", std::clamp<int64_t>(shape.k / 1024, 1, std::min<int64_t>(wanted, 32)));
  return {kernel, tiles, round_up(ceil_div(std::max<int64_t>(shape.k, 1), splits), kernel.TILE_K)};
}

}  // namespace gpuops::ops::matmul
