// Chooses how the loss kernels share out a row. See shaders/loss/row.glsl.
#pragma once

#include "ops/planning.h"
#include "shaders/loss/parameters.h"

namespace gpuops::ops::cross_entropy {

namespace shader = shaders::loss;

enum class Pass : uint8_t { Loss, LossAndGradient, Gradient };

// It never depends on the chunk, so placement does not change the bits.
struct Plan {
  shader::Constants constants;
  int64_t parts;
  int64_t part_vectors;
};

inline Plan plan_rows(const DeviceInfo& device, uint32_t type, int64_t rows, int64_t classes,
                      Pass pass) {
  const int64_t vectors = std::max<int64_t>(1, classes * item_bytes(type) / 16);
  int64_t threads = pass == Pass::LossAndGradient ? 128 : 256;
  int64_t held = pass == Pass::LossAndGradient ? 8 : 4;
  // A part that fits in registers is read once. The loss alone needs parts only to fill the GPU.
  bool split = pass == Pass::Gradient ||
               (device.features.concurrent_groups && (pass == Pass::LossAndGradient || rows < 512));
  if (device.tuning.few_cores) {
    // One subgroup a row spares the barriers, but a long row needs more to keep its loops short.
    threads = device.tuning.short_loops ? ceil_div(vectors, 4096) : 1;
    held = 2;
    split = false;
  } else if (!split && pass == Pass::LossAndGradient) {
    // Few rows at a time, so that the second read finds them in the cache.
    threads = device.tuning.widest_group;
    held = 4;
  }
  threads =
      tuned("cross_entropy.threads", workgroup_size(device, ceil_div(vectors, held), threads));
  const int64_t parts =
      tuned("cross_entropy.split", split ? 1 : 0) != 0
          ? std::min<int64_t>(shader::MAX_PARTS, ceil_div(vectors, threads * held))
          : 1;
  return {{.THREADS = threads, .TYPE = type, .HELD = held},
          parts,
          round_up(ceil_div(vectors, parts), device.subgroup_size)};
}

// For the kernels of shaders/loss/sweeps.glsl.
inline uint32_t sweep_threads(const DeviceInfo& device, int64_t classes) {
  const vulkan::Tuning& tuning = device.tuning;
  if (!tuning.few_cores) return workgroup_size(device, ceil_div(classes, 16), 512);
  return workgroup_size(device, tuning.short_loops ? ceil_div(classes, 16384) : 1);
}

}  // namespace gpuops::ops::cross_entropy
