// The device's random generator: a seed, and a count of the ops that have drawn from it.
#pragma once

#include <ATen/core/Generator.h>

namespace gpuops::device {

// With shaders/common/philox.glsl, it names an endless run of random words that no other op gets.
struct Philox {
  uint64_t seed;
  uint64_t offset;
};

// Advances `generator`, or else the default one of `device`.
Philox reserve_philox(const std::optional<at::Generator>& generator, c10::Device device);

const at::Generator& default_generator(c10::Device device);
at::Generator new_generator(c10::Device device);

}  // namespace gpuops::device
