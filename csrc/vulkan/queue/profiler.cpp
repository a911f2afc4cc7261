#include "vulkan/queue/profiler.h"

#include <atomic>
#include <cmath>
#include <mutex>

namespace gpuops::vulkan {
namespace {

std::mutex log_mutex;
std::atomic<int> open_profiles{0};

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
  if (--open_profiles == 0) kernel_log().clear();
  return kernels;
}

bool profiling() {
  return open_profiles > 0;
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
  kernels_.push_back(
      {.name = kernel.name(), .gpu_us = NAN, .threads = kernel.threads(), .groups = groups});
  stamp(commands, 0);
}

void Stopwatch::after(VkCommandBuffer commands) {
  stamp(commands, 1);
}

void Stopwatch::stamp(VkCommandBuffer commands, uint32_t which) {
  if (!device_.info().features.timestamps) return;
  const auto index = static_cast<uint32_t>(kernels_.size() - 1);
  device_.api().CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT,
                                  pools_[index / kKernelsPerPool].get(),
                                  index % kKernelsPerPool * 2 + which);
}

void Stopwatch::report() {
  if (kernels_.empty()) return;
  for (uint32_t i = 0; device_.info().features.timestamps && i < kernels_.size(); ++i) {
    VkQueryPool pool = pools_[i / kKernelsPerPool].get();
    const uint32_t query = i % kKernelsPerPool * 2;
    kernels_[i].gpu_us = microseconds(device_, read_ticks(device_, pool, query),
                                      read_ticks(device_, pool, query + 1));
  }
  const std::scoped_lock lock(log_mutex);
  if (profiling()) kernel_log().insert(kernel_log().end(), kernels_.begin(), kernels_.end());
  kernels_.clear();
}

}  // namespace gpuops::vulkan
