// Chooses the kernel for a few rows times a weight. See shaders/linear_rows/frame.glsl.
#pragma once

#include "ops/product/shape.h"
#include "shaders/linear_rows/parameters.h"

namespace gpuops::ops::linear_rows {

namespace shader = shaders::linear_rows;
using Kernel = vulkan::Kernel<shader::Parameters, shader::Constants>;

// One workgroup takes a whole sum, so a longer one of floats is left to kernels that split it.
constexpr int64_t kLongestFloatSum = 32768;

enum class Arithmetic : uint8_t { Float, Fixed, Int8 };

struct Shape {
  uint32_t type;
  int64_t m;  // that share a weight
  int64_t n;
  int64_t depth;
  product::Packing packing;
  bool may_quantize_a = false;
};

inline Arithmetic arithmetic_for(const DeviceInfo& device, const Shape& shape) {
  const uint32_t levels = shape.packing.format >> shaders::planes::LEVELS_SHIFT & 15;
  const bool fits = shape.packing.integer_block != 0 && levels != shaders::planes::IQ4;
  return product::has_quick_dots(device) && fits && shape.may_quantize_a && shape.type != FLOAT32
             ? Arithmetic::Fixed
             : Arithmetic::Float;
}

// The threads that share a sum. They follow n only where it is narrow, so that the layers of one
// input can be joined and keep their bits.
inline int64_t lanes_for(const DeviceInfo& device, const Shape& shape, int64_t runs) {
  if (device.tuning.few_cores) return 16;
  // More threads each have less of a long row to quantize.
  const bool is_long = shape.packing.format == INT8_TILES && runs >= 512;
  const int64_t most = shape.n <= 128 ? 256 : is_long ? 128 : 64;
  return std::clamp<int64_t>(std::bit_floor(u32(runs + runs / 2)), 16, most);
}

inline Kernel plan(const DeviceInfo& device, const Shape& shape, Arithmetic arithmetic) {
  const vulkan::Tuning& tuning = device.tuning;
  const bool shuffles = device.features.full_subgroups;
  const bool is_int8 = arithmetic == Arithmetic::Int8;
  const bool roomy = shuffles && !tuning.few_registers && device.max_shared_bytes >= 32 * kKiB;
  const int64_t rows = std::min<int64_t>(std::bit_ceil(u32(shape.m)), roomy ? 8 : 4);
  // A step is unrolled, and holds its loads and the next step's in registers.
  const bool short_runs = is_int8 || rows > (tuning.slow_compiler || tuning.few_registers ? 1 : 2);
  const int64_t run = shape.packing.format == FLOATS ? 16 / item_bytes(shape.type)
                                                     : shape.packing.run(short_runs ? 16 : 32);
  const int64_t widest = workgroup_size(device,
                                        tuning.few_cores ? 32
                                        : shuffles       ? 512
                                                         : 64,
                                        tuning.widest_group);

  // In quarters of a byte for each item.
  const int64_t staged = rows * (is_int8 ? 4 : arithmetic == Arithmetic::Fixed ? 10 : 17);
  const int64_t room = std::min<int64_t>(device.max_shared_bytes, 48 * kKiB) - 7 * kKiB;
  const int64_t longest = std::bit_floor(u32(4 * room / staged));
  const int64_t runs = ceil_div(shape.depth, run);
  const int64_t lanes = std::min({lanes_for(device, shape, runs), widest, longest / run});
  const int64_t wanted = shape.n <= 128 ? 256 : std::max<int64_t>(256, 4 * lanes);
  const int64_t threads = std::clamp(wanted, lanes, widest);
  const int64_t shuffled = shuffles ? std::min<int64_t>(device.subgroup_size, lanes) : 1;
  const int64_t turn_bytes = (rows + int64_t{is_int8}) * threads / shuffled * 16;
  const int64_t covering =
      std::bit_ceil(u32(std::clamp<int64_t>(shape.depth, 1024, longest + 1024)));

  // Older AMD GPUs halve the registers of so wide a workgroup.
  const bool crowded = threads > 256 && device.subgroup_size > 32;
  const auto make = is_int8                           ? shader::linear_rows_int8
                    : arithmetic == Arithmetic::Fixed ? shader::linear_rows_fixed
                                                      : shader::linear_rows;
  const bool has_dot = device.features.integer_dot && tuned("int8.extensions", 1) > 0;
  Kernel kernel = make(
      {.THREADS = threads,
       .TYPE = shape.type,
       .TILE_M = rows,
       .TILE_K = std::clamp(tuning.few_cores && !is_int8 ? 1024 : covering, lanes * run, longest),
       .LANES = lanes,
       .SHUFFLED = shuffled,
       .MOST_TURNS =
           std::clamp<int64_t>(std::min<int64_t>(6 * kKiB / turn_bytes, 16), 1, lanes / (2 * rows)),
       .PREFETCH = !tuning.few_registers && !crowded,
       .FORMAT = shape.packing.format,
       .RUN = run,
       .GROUP = shape.packing.group,
       .BAND = shape.packing.band},
      is_int8 && has_dot ? "dot" : "");
  kernel.full_subgroups = shuffles;
  return kernel;
}

// It needs rows of whole units, which its threads can hold while they find the range.
inline std::optional<Kernel> plan_int8(const DeviceInfo& device, const Shape& shape) {
  // A head has so many workgroups that quantizing in each costs more than a dispatch.
  const int64_t most_rows = tuned("int8.fused_rows", shape.n < 32768 ? 4 : 2);
  if (shape.m > most_rows || shape.depth == 0 || shape.depth % shader::UNIT != 0)
    return std::nullopt;
  const Kernel kernel = plan(device, shape, Arithmetic::Int8);
  const int64_t held_bytes = kernel.TILE_K / kernel.THREADS * item_bytes(shape.type);
  const bool fits =
      shape.depth <= kernel.TILE_K && held_bytes <= (device.tuning.few_registers ? 128 : 256);
  return fits ? std::optional(kernel) : std::nullopt;
}

inline int64_t count_tiles(const Kernel& kernel, int64_t pairs, int64_t turns) {
  return ceil_div(pairs, turns * 2 * (kernel.THREADS / kernel.LANES));
}

// Each workgroup stages `a` for itself, so there are no more of them than run at once, or else
// whole waves of them. `pairs` has each part's.
inline int64_t turns_for(const DeviceInfo& device, const Kernel& kernel, int64_t row_tiles,
                         std::span<const int64_t> pairs) {
  if (device.tuning.few_cores) return kernel.MOST_TURNS;
  const int64_t at_once = device.cores * ceil_div(int64_t{512}, kernel.THREADS);
  const auto waves = [&](int64_t turns) {
    int64_t tiles = 0;
    for (const int64_t count : pairs) tiles += row_tiles * count_tiles(kernel, count, turns);
    return ceil_div(tiles, at_once);
  };
  int64_t turns = kernel.MOST_TURNS;
  while (turns > 1 && waves(turns - 1) == waves(turns)) --turns;
  return turns;
}

}  // namespace gpuops::ops::linear_rows
