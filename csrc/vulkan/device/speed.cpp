#include "vulkan/device/speed.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "shaders/common/speed_probe.comp"
#include "vulkan/queue/queue.h"

namespace gpuops::vulkan {
namespace {

// At the probe's rate. A kernel that reaches a tenth of that rate then takes 0.5 s.
constexpr double kSubmissionSeconds = 0.05;
// Long enough that the turns of other programs on the GPU do not decide the result.
constexpr double kLongEnoughSeconds = 0.02;
constexpr uint32_t kThreads = 128;

}  // namespace

double measure_submission_flops(const Device& device) {
  // A recording of its own, since an op may be in the middle of the usual one.
  Queue queue(device, [] {});
  const auto result = Buffer::allocate(device, 4, Placement::Host);
  const shaders::probe::Parameters parameters{.result = result->address(), .factor = 0.25};
  const auto seconds_for = [&](double flops) {
    queue.use(result);
    queue.dispatch(shaders::probe::speed_probe({.THREADS = kThreads}).specialization(),
                   std::as_bytes(std::span(&parameters, 1)),
                   static_cast<uint64_t>(flops) / (kThreads * shaders::probe::FLOPS), false);
    const auto start = std::chrono::steady_clock::now();
    queue.wait(queue.submit());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };

  // One stall would otherwise have all of the process's work cut too finely.
  const auto confirmed_seconds_for = [&](double flops) {
    const double seconds = seconds_for(flops);
    return seconds < kLongEnoughSeconds ? seconds : std::min(seconds, seconds_for(flops));
  };

  double flops = kLeastSubmissionFlops / 64;
  seconds_for(flops);  // a driver may finish compiling at the first use
  double seconds = confirmed_seconds_for(flops);
  while (seconds < kLongEnoughSeconds && flops < kMostSubmissionFlops / 2) {
    flops *= 4;
    seconds = confirmed_seconds_for(flops);
  }
  // A power of two, so that most runs cut their work alike.
  const double budget = std::exp2(std::floor(std::log2(flops / seconds * kSubmissionSeconds)));
  return std::clamp(budget, kLeastSubmissionFlops, kMostSubmissionFlops);
}

}  // namespace gpuops::vulkan
