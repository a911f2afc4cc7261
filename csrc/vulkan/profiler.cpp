#include "vulkan/profiler.h"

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

}  // namespace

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
    const VkQueryPoolCreateInfo create{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                       .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                       .queryCount = 2 * kKernelsPerPool};
    if (index / kKernelsPerPool == pools_.size()) {
      pools_.emplace_back(device_, device_.api().CreateQueryPool, create, "vkCreateQueryPool");
    }
    device_.api().CmdResetQueryPool(commands, pools_[index / kKernelsPerPool].get(), 0,
                                    create.queryCount);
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
    std::array<uint64_t, 2> ticks{};
    device_.check(device_.api().GetQueryPoolResults(
                      device_.handle(), pools_[i / kKernelsPerPool].get(), i % kKernelsPerPool * 2,
                      2, sizeof ticks, ticks.data(), sizeof(uint64_t),
                      VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
                  "vkGetQueryPoolResults");
    const uint64_t valid_bits = UINT64_MAX >> (64 - device_.physical().timestamp_bits);
    kernels_[i].gpu_us = static_cast<double>((ticks[1] - ticks[0]) & valid_bits) *
                         device_.info().timestamp_period_ns / 1000;
  }
  const std::scoped_lock lock(log_mutex);
  if (profiling()) kernel_log().insert(kernel_log().end(), kernels_.begin(), kernels_.end());
  kernels_.clear();
}

}  // namespace gpuops::vulkan
