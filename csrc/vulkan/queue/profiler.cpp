#include "vulkan/queue/profiler.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <mutex>
#include <utility>

namespace gpuops::vulkan {
namespace {

// After a longer pause, the two clocks may have drifted apart by more than a submission's delay.
constexpr int64_t kLongestPauseNs = 1'000'000'000;

std::mutex log_mutex;
std::atomic<int> open_profiles{0};
thread_local uint64_t current_label = 0;

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::vector<KernelTime>& kernel_log() {
  static auto* const instance = new std::vector<KernelTime>;
  return *instance;
}

Owned<VkQueryPool, &DeviceApi::DestroyQueryPool> make_pool(const Device& device, uint32_t count) {
  const VkQueryPoolCreateInfo create{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                     .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                     .queryCount = count};
  return {device, device.api().CreateQueryPool, create, "vkCreateQueryPool"};
}

uint64_t read_ticks(const Device& device, VkQueryPool pool, uint32_t query) {
  uint64_t ticks = 0;
  device.check(device.api().GetQueryPoolResults(device.handle(), pool, query, 1, sizeof ticks,
                                                &ticks, sizeof ticks,
                                                VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
               "vkGetQueryPoolResults");
  return ticks;
}

// The counter may have wrapped in between.
double microseconds(const Device& device, uint64_t start, uint64_t end) {
  const uint32_t unused_bits = 64 - device.physical().timestamp_bits;
  const int64_t ticks = static_cast<int64_t>((end - start) << unused_bits) >> unused_bits;
  return static_cast<double>(ticks) * device.info().timestamp_period_ns / 1000;
}

}  // namespace

Timestamp::Timestamp(const Device& device) : device_(device), pool_(make_pool(device, 1)) {}

void Timestamp::write(VkCommandBuffer commands) const {
  device_.api().CmdResetQueryPool(commands, pool_.get(), 0, 1);
  device_.api().CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool_.get(), 0);
}

double Timestamp::microseconds_until(const Timestamp& later) const {
  return microseconds(device_, read_ticks(device_, pool_.get(), 0),
                      read_ticks(device_, later.pool_.get(), 0));
}

size_t start_profile() {
  const std::scoped_lock lock(log_mutex);
  ++open_profiles;
  return kernel_log().size();
}

std::vector<KernelTime> stop_profile(size_t mark) {
  const std::scoped_lock lock(log_mutex);
  std::vector<KernelTime> kernels(kernel_log().begin() + static_cast<ptrdiff_t>(mark),
                                  kernel_log().end());
  if (--open_profiles == 0) kernel_log() = std::vector<KernelTime>();
  return kernels;
}

bool profiling() {
  return open_profiles > 0;
}

void label_kernels(uint64_t label) {
  current_label = label;
}

int64_t HostClock::place(const Device& device, int64_t submitted_ns, uint64_t first_ticks,
                         int64_t duration_ns) {
  int64_t start_ns = submitted_ns;
  if (last_ && submitted_ns - last_->end_ns < kLongestPauseNs) {
    const int64_t by_ticks =
        last_->start_ns +
        std::llround(microseconds(device, last_->first_ticks, first_ticks) * 1000);
    start_ns = std::max({submitted_ns, last_->end_ns, std::min(by_ticks, now_ns() - duration_ns)});
  }
  last_ = {first_ticks, start_ns, start_ns + duration_ns};
  return start_ns;
}

void Stopwatch::before(VkCommandBuffer commands, const Specialization& kernel, uint64_t groups) {
  const size_t index = kernels_.size();
  if (device_.info().features.timestamps && index % kKernelsPerPool == 0) {
    if (index / kKernelsPerPool == pools_.size()) {
      pools_.push_back(make_pool(device_, 2 * kKernelsPerPool));
    }
    device_.api().CmdResetQueryPool(commands, pools_[index / kKernelsPerPool].get(), 0,
                                    2 * kKernelsPerPool);
  }
  kernels_.push_back({.name = kernel.name(),
                      .gpu_us = NAN,
                      .threads = kernel.threads(),
                      .groups = groups,
                      .device = device_.info().index,
                      .label = current_label,
                      .recording_began_ns = now_ns()});
  stamp(commands, 0);
}

void Stopwatch::after(VkCommandBuffer commands) {
  stamp(commands, 1);
  kernels_.back().recording_ended_ns = now_ns();
}

void Stopwatch::note_submission() {
  if (!kernels_.empty()) submitted_ns_ = now_ns();
}

void Stopwatch::stamp(VkCommandBuffer commands, uint32_t which) {
  if (!device_.info().features.timestamps) return;
  const auto index = static_cast<uint32_t>(kernels_.size() - 1);
  device_.api().CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT,
                                  pools_[index / kKernelsPerPool].get(),
                                  index % kKernelsPerPool * 2 + which);
}

void Stopwatch::read_times(HostClock& clock) {
  const uint64_t first_ticks = read_ticks(device_, pools_.front().get(), 0);
  uint64_t ticks = first_ticks;
  // Each timestamp follows the one before, so a step back is the counter's and takes no time.
  const auto microseconds_until = [&](uint32_t index, uint32_t which) {
    const uint64_t next = read_ticks(device_, pools_[index / kKernelsPerPool].get(),
                                     index % kKernelsPerPool * 2 + which);
    return std::max(0.0, microseconds(device_, std::exchange(ticks, next), next));
  };
  int64_t elapsed_ns = 0;
  for (uint32_t i = 0; i < kernels_.size(); ++i) {
    kernels_[i].start_ns = elapsed_ns += std::llround(microseconds_until(i, 0) * 1000);
    kernels_[i].gpu_us = microseconds_until(i, 1);
    elapsed_ns += std::llround(kernels_[i].gpu_us * 1000);
  }
  const int64_t start_ns = clock.place(device_, submitted_ns_, first_ticks, elapsed_ns);
  for (KernelTime& kernel : kernels_) kernel.start_ns += start_ns;
}

void Stopwatch::report(HostClock& clock) {
  if (kernels_.empty()) return;
  if (device_.info().features.timestamps) {
    read_times(clock);
  } else {
    for (KernelTime& kernel : kernels_) kernel.start_ns = submitted_ns_;
  }
  const std::scoped_lock lock(log_mutex);
  if (profiling()) kernel_log().insert(kernel_log().end(), kernels_.begin(), kernels_.end());
  kernels_.clear();
}

}  // namespace gpuops::vulkan
