// Chooses rms_norm's kernel. See shaders/norm/rms_norm.comp.
#pragma once

#include "ops/planning.h"
#include "shaders/norm/rms_norm.h"

namespace gpuops::ops::norm {

namespace norm_shader = shaders::rms_norm;

struct NormShape {
  uint32_t type;
  int64_t rows;
  int64_t width;
  bool backward;
  bool weight_gradient;
};

struct NormPlan {
  vulkan::Kernel<norm_shader::Parameters, norm_shader::Constants> kernel;
  int64_t turns;
  int64_t bundle_rows;
};

inline NormPlan plan_norm(const DeviceInfo& device, const NormShape& shape) {
  const vulkan::Tuning& tuning = device.tuning;
  const int64_t items = 16 / item_bytes(shape.type);
  const int64_t vectors = ceil_div(shape.width, items);
  // The rows of a decoding step wait for the kernel's code, which grows with what a thread holds.
  const bool brief = shape.rows <= 8 && !shape.backward;
  const int64_t most_held = tuned("rms_norm.items", tuning.few_registers ? 8 : 32) / items;
  const int64_t wanted_held = brief ? 8 / items : most_held;
  const int64_t subgroup = device.features.full_subgroups ? device.subgroup_size : 1;
  const int64_t most_lanes =
      std::min<int64_t>({std::bit_floor(device.max_threads), 256, 64 * subgroup});
  const int64_t lanes =
      std::min<int64_t>(std::bit_ceil(u32(ceil_div(vectors, wanted_held))), most_lanes);
  const int64_t held = std::min(ceil_div(vectors, lanes), most_held);
  const int64_t threads = workgroup_size(device, std::max(lanes, tuned("rms_norm.threads", 128)));
  auto kernel = norm_shader::rms_norm({.THREADS = threads,
                                       .TYPE = shape.type,
                                       .BACKWARD = shape.backward,
                                       .WEIGHT_GRADIENT = shape.weight_gradient,
                                       .LANES = lanes,
                                       .SHUFFLED = std::min(lanes, subgroup),
                                       .HELD = held,
                                       .SLICES = ceil_div(vectors, lanes * held)});
  kernel.full_subgroups = kernel.SHUFFLED > 1;

  // Enough bundles to fill a GPU, and few enough that their parts add little traffic.
  const int64_t teams = threads / lanes;
  int64_t turns =
      shape.weight_gradient && kernel.SLICES == 1
          ? std::clamp<int64_t>(shape.rows / (teams * tuned("rms_norm.bundles", 1024)), 1, 64)
      : shape.weight_gradient ? 4
                              : 1;
  if (shape.weight_gradient) {
    const auto most_bytes = static_cast<int64_t>(device.max_allocation_bytes / 4);
    turns = std::max(turns, ceil_div(shape.rows * shape.width * 4, teams * most_bytes));
  }
  return {kernel, turns, turns * teams};
}

}  // namespace gpuops::ops::norm
