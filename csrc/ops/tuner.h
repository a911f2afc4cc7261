// Times rival kernels on the user's own GPU, once for each kind of shape, and keeps the winners.
#pragma once

#include "ops/common.h"

namespace gpuops::ops::tuner {

// Records a rival's work so many times, and gives what that wrote. It must change nothing else.
template <class Rival>
using Trial = c10::function_ref<std::vector<Tensor>(Rival rival, int repeats)>;

// The part of a trial that is repeated. With no repeats, it is rehearsed.
inline void repeat(runtime::Launch& launch, int repeats, c10::function_ref<void()> record) {
  if (repeats == 0) launch.rehearse();
  for (int i = 0; i < std::max(repeats, 1); ++i) record();
}

// Whether work is large enough for its rivals to be listed.
bool is_worth_choosing(double flops);

// Lengths within a factor of four are one kind.
inline int64_t bucket(int64_t length) {
  return (static_cast<int64_t>(
              std::bit_width(static_cast<uint64_t>(std::max<int64_t>(length, 1) - 1))) +
          1) /
         2;
}

size_t choose_index(c10::Device device, std::span<const vulkan::Specialization> rivals,
                    c10::IntArrayRef kind, Trial<size_t> trial);

// The first rival serves wherever there is no winner yet and none can be timed: in a capture, in a
// profile, on a software driver, and for tensors of other devices. The others must give its bits,
// and one that is seen not to is dropped.
template <class Kernel>
Kernel choose(c10::Device device, const std::vector<Kernel>& rivals, c10::IntArrayRef kind,
              std::type_identity_t<Trial<const Kernel&>> trial) {
  c10::SmallVector<vulkan::Specialization, 8> names;
  for (const Kernel& rival : rivals) names.push_back(rival.specialization());
  return rivals[choose_index(
      device, {names.data(), names.size()}, kind,
      [&](size_t index, int repeats) { return trial(rivals[index], repeats); })];
}

}  // namespace gpuops::ops::tuner
