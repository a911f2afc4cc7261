// Chooses how general_cross_entropy.comp shares out a row.
#pragma once

#include "ops/planning.h"
#include "shaders/loss/general.h"

namespace gpuops::ops::cross_entropy {

namespace general_shader = shaders::general_loss;

// With fewer, backward finds the softmax again for less than its state would cost to keep.
constexpr int64_t kLeastClassesWithState = 65;

struct GeneralShape {
  int64_t classes;
  bool along_classes;
  bool probabilities;
  bool elaborate;  // a cap or the statistics, which take several more registers for each logit
};

inline auto plan_general(const DeviceInfo& device, const GeneralShape& shape) {
  const auto [classes, along_classes, probabilities, elaborate] = shape;
  const vulkan::Tuning& tuning = device.tuning;
  const bool cramped = tuning.slow_compiler || tuning.few_registers;
  const int64_t steps = along_classes ? ceil_div(classes, 4) : classes;
  // A thread that holds all of a pixel's classes meets no barrier.
  const bool alone = !cramped && !elaborate && !along_classes && steps <= (probabilities ? 12 : 24);
  const int64_t usual_held = cramped ? 2 : probabilities && !along_classes ? 4 : 8;
  const int64_t most_held = alone ? steps : usual_held / (elaborate ? 2 : 1);
  const int64_t threads = workgroup_size(device, tuning.few_cores ? 32 : alone ? 64 : 256);
  // Eight teams side by side read at least 64 bytes of each class.
  int64_t most_ways = along_classes ? threads : std::max<int64_t>(threads / 8, 1);
  if (tuning.few_cores && !along_classes) most_ways = steps > 4096 ? threads : 1;
  const int64_t ways =
      tuned("general_loss.ways",
            std::min<int64_t>(std::bit_ceil(u32(ceil_div(steps, most_held))), most_ways));
  const int64_t held = std::min(ceil_div(steps, ways), most_held);
  const bool shuffles = along_classes && device.features.full_subgroups;
  auto kernel = general_shader::general_cross_entropy(
      {.THREADS = threads,
       .HELD = held,
       .WAYS = ways,
       .ALONG_CLASSES = along_classes,
       .EXACT = held * ways == steps,
       .SHUFFLED = shuffles ? std::min(u32(ways), device.subgroup_size) : 1});
  kernel.full_subgroups = kernel.SHUFFLED > 1;
  return kernel;
}

}  // namespace gpuops::ops::cross_entropy
