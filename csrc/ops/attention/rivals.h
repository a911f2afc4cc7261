// The other forms of a tiled attention kernel that the tuner times. They give its bits, since each
// row meets the other side's in the same order, and its softmax in the same blocks.
#pragma once

#include "ops/attention/plan.h"

namespace gpuops::ops::attention {

// As the shaders declare it, with a little to spare.
inline int64_t shared_bytes(const Kernel& kernel) {
  const int64_t tile = kernel.TILE;
  const int64_t step = kernel.STEP;
  const int64_t small_arrays = 48 * std::max(tile, step) + tile * step / 8 + 256;
  if (kernel.shader == shader::attention_tiles.name)
    return (tile + step) * (4 * step + 16) + small_arrays;
  const int64_t staged = std::max(std::max(2 * step, tile) * (2 * kernel.PART + 16), tile * 144);
  return staged + (kernel.variant.starts_with("nv2") ? 0 : tile * 112) + small_arrays;
}

inline std::vector<Kernel> rivals_of(const Kernel& first, const DeviceInfo& device) {
  std::vector<Kernel> rivals{first};
  const auto add = [&](const Kernel& rival) {
    const auto is_same = [&](const Kernel& other) {
      return rival.specialization().constants == other.specialization().constants;
    };
    if (rival.THREADS <= device.max_threads &&
        rival.THREADS >= std::max<uint32_t>(rival.STEP, rival.TILE) &&
        shared_bytes(rival) <= device.max_shared_bytes && std::ranges::none_of(rivals, is_same)) {
      rivals.push_back(rival);
    }
  };
  if (first.shader == shader::attention_tiles.name) {
    for (const auto [tile, rows] : {std::array{64U, 8U}, {64U, 4U}, {32U, 4U}}) {
      Kernel rival = first;
      rival.TILE = tile;
      rival.ROWS = rows;
      rival.THREADS = tile / rows * first.LANES;
      add(rival);
    }
  } else if (first.PART == first.DIM) {
    // References and factors change between blocks.
    const bool keeps_block = first.PASS == shader::FORWARD || first.SCALED;
    for (const auto [subgroups, step, block, prefetch] : {std::array{4U, 64U, 32U, 1U},
                                                          {4U, 64U, 32U, 0U},
                                                          {8U, 64U, 32U, 1U},
                                                          {8U, 64U, 32U, 0U},
                                                          {4U, 64U, 16U, 0U}}) {
      Kernel rival = first;
      rival.THREADS = subgroups * device.subgroup_size;
      rival.TILE = subgroups * first.SHAPE_M;
      rival.BLOCK = keeps_block ? u32(first.BLOCK) : block;
      rival.STEP = std::max<uint32_t>(step, rival.BLOCK);
      rival.PREFETCH = prefetch != 0;
      add(rival);
    }
  }
  return rivals;
}

}  // namespace gpuops::ops::attention
