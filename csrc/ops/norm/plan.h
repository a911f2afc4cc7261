// Chooses how a norm's kernel shares out the rows. See shaders/norm/norm.glsl.
#pragma once

#include "ops/planning.h"
#include "shaders/norm/parameters.h"

namespace gpuops::ops::norm {

namespace shader = shaders::norm;

struct Shape {
  uint32_t type;
  int64_t rows;
  int64_t width;
  bool centered;
  bool backward;
  int64_t gradients;  // of the weight and the bias
};

struct Plan {
  vulkan::Kernel<shader::Parameters, shader::Constants> kernel;
  int64_t turns;
  int64_t bundle_rows;
};

inline Plan plan(const DeviceInfo& device, const Shape& shape) {
  const int64_t items = 16 / item_bytes(shape.type);
  const int64_t vectors = ceil_div(shape.width, items);
  // The rows of a decoding step wait for the kernel's code, which grows with what a thread holds.
  const bool brief = shape.rows <= 8 && !shape.backward;
  // Ragged rows are loaded an element at a time, each into a register.
  const bool crowded = shape.gradients > 1 || shape.width % items != 0;
  const int64_t most_held = (device.tuning.few_registers ? 8 : crowded ? 16 : 32) / items;
  const int64_t wanted_held = brief ? 8 / items : most_held;
  const int64_t subgroup = device.features.full_subgroups ? device.subgroup_size : 1;
  const int64_t most_lanes =
      std::min<int64_t>({std::bit_floor(device.max_threads), 256, 64 * subgroup});
  const int64_t lanes =
      std::min<int64_t>(std::bit_ceil(u32(ceil_div(vectors, wanted_held))), most_lanes);
  const int64_t held = std::min(ceil_div(vectors, lanes), most_held);
  const int64_t threads = workgroup_size(device, std::max<int64_t>(lanes, 128));
  auto kernel = (shape.centered ? shader::layer_norm
                                : shader::rms_norm)({.THREADS = threads,
                                                     .TYPE = shape.type,
                                                     .BACKWARD = shape.backward,
                                                     .GRADIENTS = shape.gradients,
                                                     .LANES = lanes,
                                                     .SHUFFLED = std::min(lanes, subgroup),
                                                     .HELD = held,
                                                     .WIDE = vectors > lanes * held});
  kernel.full_subgroups = kernel.SHUFFLED > 1;
  const int64_t teams = threads / lanes;
  if (shape.gradients == 0) return {kernel, 1, teams};

  // Enough bundles to fill a GPU, and few enough that their parts add little traffic.
  const int64_t most_turns = kernel.WIDE ? 4 : 64;
  const auto most_bytes = static_cast<int64_t>(device.max_allocation_bytes / 4);
  const int64_t turns = std::max(
      std::clamp<int64_t>(shape.rows / (teams * tuned("rms_norm.bundles", 1024)), 1, most_turns),
      ceil_div(shape.rows * shape.width * 4 * shape.gradients, teams * most_bytes));
  return {kernel, turns, turns * teams};
}

}  // namespace gpuops::ops::norm
