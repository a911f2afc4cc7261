// Chooses the kernels that quantize and multiply. See shaders/int8/linear.glsl.
#pragma once

#include "ops/planning.h"
#include "shaders/int8/linear.h"
#include "shaders/int8/packing.h"

namespace gpuops::ops::int8 {

namespace packing = shaders::packing;
namespace linear = shaders::int8_linear;
using LinearKernel = vulkan::Kernel<linear::Parameters, linear::Constants>;

constexpr int64_t kPackRows = linear::PACK_ROWS;
constexpr int64_t kPackColumns = linear::PACK_COLUMNS;
constexpr uint32_t kLeastKhrStep = 64;  // the padded rows must hold one

// The quantizer's threads, the rows that they share, and the vectors that each holds.
struct Share {
  int64_t threads;
  int64_t rows;
  int64_t held;
};

inline Share share_whole_rows(const DeviceInfo& device, uint32_t type, int64_t rows,
                              int64_t vectors, int64_t lanes, bool c4) {
  // A few rows wait mostly for the kernel's code, which grows with what a thread holds.
  const bool brief = device.tuning.few_cores || rows <= 64;
  // Many rows fill a GPU even with few threads for each.
  const bool ample = rows >= 4096 && !device.tuning.few_registers;
  const int64_t most_held = tuned("quantize.most_held", brief                            ? 2
                                                        : ample && c4                    ? 16
                                                        : vectors > (ample ? 256 : 1024) ? 8
                                                                                         : 5);
  // Enough threads to hold a row in registers.
  const int64_t row_threads =
      std::max<int64_t>(lanes, std::bit_ceil(u32(ceil_div(vectors, most_held))));
  const int64_t held = std::clamp<int64_t>(ceil_div(vectors, row_threads), 2, most_held);
  // More rows make the writes to a tile adjoin, and leave fewer workgroups to take turns.
  const bool roomy = held > 5 || (held == 4 && row_threads <= 128);
  // In the c4 layout, so do the reads of 64 or 128 bytes.
  const int64_t wanted_rows = c4 ? (ample ? 32 : 16) / item_bytes(type) : roomy ? 4 : 2;
  const int64_t wanted = std::max<int64_t>(tuned("quantize.rows", wanted_rows) * row_threads, 256);
  const int64_t threads = workgroup_size(device, wanted, device.tuning.widest_group);
  return {threads, std::max<int64_t>(1, threads / row_threads), held};
}

// With given scales. Many rows make the sums adjoin, and in the c4 layout the reads too.
inline Share share_tiles(const DeviceInfo& device, int64_t rows, int64_t lanes) {
  const int64_t threads = workgroup_size(device, 64, device.tuning.widest_group);
  return {threads, std::clamp<int64_t>(threads / lanes, 1, std::bit_ceil(u32(rows))),
          device.tuning.few_cores ? 2 : 8};
}

inline auto plan_quantize(const DeviceInfo& device, uint32_t type, int64_t rows, int64_t columns,
                          int64_t tile_columns, bool c4 = false, bool given = false) {
  const int64_t row_bytes = columns * item_bytes(type);
  const uint32_t tile_bytes = u32(tile_columns * item_bytes(type));
  const bool sums = device.features.full_subgroups && std::has_single_bit(tile_bytes) &&
                    tile_bytes >= 16 && tile_bytes / 16 <= device.subgroup_size;
  const uint32_t lanes = sums ? tile_bytes / 16 : 4;
  const auto [threads, group_rows, held] =
      given ? share_tiles(device, rows, lanes)
            : share_whole_rows(device, type, rows, ceil_div(row_bytes, 16), lanes, c4);
  const int64_t batch_bytes = 16 * held * (threads / group_rows);
  const bool whole = given ? row_bytes % batch_bytes == 0 : row_bytes == batch_bytes;
  auto kernel = packing::quantize_pack_int8({.THREADS = threads,
                                             .TYPE = type,
                                             .TILE_COLUMNS = tile_columns,
                                             .GROUP_ROWS = group_rows,
                                             .LANES = lanes,
                                             .HELD = held,
                                             .SUMS = sums,
                                             .EXACT = whole && columns % tile_columns == 0,
                                             .C4 = c4});
  kernel.full_subgroups = sums;
  return kernel;
}

struct LinearShape {
  uint32_t m;
  uint32_t n;
  uint32_t k;
  bool aligned_result;  // its rows start at multiples of four elements
};

inline LinearKernel plan_few_rows(const DeviceInfo& device, const LinearShape& shape,
                                  std::string_view variant) {
  const bool few_cores = device.tuning.few_cores;
  const uint32_t rows = std::min(std::bit_ceil(shape.m), 8U);
  // Each workgroup sums x for itself, so there are no more of them than fill a GPU. For one row,
  // narrower tiles keep more of the weight in flight.
  const bool narrow = rows == 1 && shape.n < 32768;
  const uint32_t wanted = few_cores ? 16
                                    : std::clamp(std::bit_floor(shape.n / (narrow ? 256 : 128)), 8U,
                                                 narrow ? 16U : 64U);
  const bool large_groups = rows == 1 ? wanted == 8 && shape.k >= 8192 : wanted == 64;
  const uint32_t wanted_threads = large_groups && !device.tuning.few_registers ? 512 : 256;
  const uint32_t threads = workgroup_size(device, few_cores ? 32 : wanted_threads);
  const bool large_weight =
      rows == 1 && int64_t{shape.n} * shape.k > 32 * kMiB && !device.tuning.few_registers;
  return linear::int8_linear_rows({.THREADS = threads,
                                   .TILE_M = rows,
                                   .TILE_N = std::min(u32(wanted), threads / 2),
                                   .OWN_SUMS = true,
                                   .HELD = few_cores      ? 1
                                           : large_weight ? 8
                                                          : 4},
                                  variant);
}

// NVIDIA's workgroup-wide matrices cannot load the packed tiles quickly, so these are KHR's.
inline LinearKernel plan_matrices(const DeviceInfo& device, const LinearShape& shape,
                                  MatrixShape matrices) {
  const bool roomy = !device.tuning.slow_compiler && !device.tuning.few_registers &&
                     device.max_shared_bytes >= 32 * kKiB;
  const bool spacious = roomy && device.max_shared_bytes >= 48 * kKiB;
  const uint32_t span = roomy ? 4 : 2;
  LinearKernel kernel =
      linear::int8_linear_khr({.TILE_M = 2 * span * matrices.m, .TILE_N = 2 * span * matrices.n});
  uint32_t step = spacious ? 128 : kLeastKhrStep;
  if (shape.m <= span * matrices.m) {
    // A narrow tile and long steps keep much of the weight in flight.
    const bool wide = spacious && shape.n >= 8192 && device.max_threads >= 8 * device.subgroup_size;
    const uint32_t across = wide ? 4 : 2;
    kernel = linear::int8_linear_khr({.TILE_M = std::max(matrices.m, std::bit_ceil(shape.m)),
                                      .TILE_N = across * matrices.n,
                                      .GRID_M = 1,
                                      .GRID_N = across,
                                      .WAYS = 2,
                                      .OWN_SUMS = true});
    step = wide && shape.m <= 16 ? 512 : roomy ? 256 : kLeastKhrStep;
  }
  if (device.tuning.slow_compiler) step = std::max(linear::PACK_COLUMNS, kernel.WAYS * matrices.k);
  kernel.THREADS = kernel.GRID_M * kernel.GRID_N * kernel.WAYS * device.subgroup_size;
  kernel.TILE_K =
      std::min(u32(tuned("int8.k", step)), std::bit_floor(round_up(shape.k, kPackColumns)));
  // The padding makes a narrow tile whole.
  kernel.WHOLE_TILES = shape.k % kernel.TILE_K == 0 &&
                       (kernel.OWN_SUMS || shape.m % kernel.TILE_M == 0) &&
                       shape.n % kernel.TILE_N == 0 && shape.aligned_result;
  return with_matrices(kernel, matrices);
}

inline LinearKernel plan_linear(const DeviceInfo& device, const LinearShape& shape) {
  // 1 allows dot products, and 2 matrices too.
  const int64_t allowed = tuned("int8.extensions", device.tuning.slow_matrices ? 1 : 2);
  const std::string_view variant = device.features.integer_dot && allowed > 0 ? "dot" : "";
  const auto matrices = allowed > 1 && shape.k > kLeastKhrStep - kPackColumns
                            ? matrices_of(device, INT8)
                            : std::nullopt;
  if (shape.m <= tuned("int8.few_rows", matrices ? 4 : 16))
    return plan_few_rows(device, shape, variant);
  if (matrices) return plan_matrices(device, shape, *matrices);
  // An emulated dot product unpacks its operands into more registers.
  const bool small =
      device.tuning.slow_compiler || (device.tuning.few_registers && !device.quick_dot);
  const int64_t span = small && device.max_threads >= 256 ? 4 : 8;
  return linear::int8_linear_tiles({.THREADS = kPackRows * kPackRows / (span * span),
                                    .TILE_M = kPackRows,
                                    .TILE_N = kPackRows,
                                    .SPAN = span},
                                   variant);
}

}  // namespace gpuops::ops::int8
