// Chooses how general_cross_entropy.comp shares out a row.
#pragma once

#include "ops/planning.h"
#include "shaders/loss/general.h"

namespace gpuops::ops::cross_entropy {

namespace general_shader = shaders::general_loss;

// With fewer, backward finds the softmax again for less than its state would cost to keep.
constexpr int64_t kLeastClassesWithState = 65;

inline auto plan_general(const DeviceInfo& device, int64_t classes, bool along_classes,
                         bool probabilities) {
  const vulkan::Tuning& tuning = device.tuning;
  const int64_t steps = along_classes ? ceil_div(classes, 4) : classes;
  const int64_t most_held =
      tuned("general_loss.held", tuning.slow_compiler || tuning.few_registers ? 2
                                 : probabilities                              ? 4
                                                                              : 8);
  const int64_t threads =
      workgroup_size(device, tuned("general_loss.threads", tuning.few_cores ? 32 : 256));
  // Eight teams side by side read at least 64 bytes of each class.
  int64_t most_ways = along_classes ? threads : std::max<int64_t>(threads / 8, 1);
  if (tuning.few_cores && !along_classes) most_ways = steps > 4096 ? threads : 1;
  const int64_t ways = std::min<int64_t>(std::bit_ceil(u32(ceil_div(steps, most_held))), most_ways);
  return general_shader::general_cross_entropy({.THREADS = threads,
                                                .HELD = std::min(ceil_div(steps, ways), most_held),
                                                .WAYS = tuned("general_loss.ways", ways),
                                                .ALONG_CLASSES = along_classes});
}

}  // namespace gpuops::ops::cross_entropy
