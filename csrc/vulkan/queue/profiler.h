// GPU time of each dispatch, and of single moments, from timestamp queries.
#pragma once

#include <string>
#include <vector>

#include "vulkan/device/device.h"
#include "vulkan/platform.h"
#include "vulkan/queue/kernel.h"

namespace gpuops::vulkan {

struct KernelTime {
  std::string name;
  double gpu_us;
  uint32_t threads;
  uint64_t groups;
};

// Profiles nest. `start` returns the mark that `stop` takes; `stop` returns the kernels that were
// retired in between.
GPUOPS_API size_t start_profile();
GPUOPS_API std::vector<KernelTime> stop_profile(size_t mark);
bool profiling();

// The moment at which the commands before it had completed.
class Timestamp {
 public:
  explicit Timestamp(const Device& device);

  void write(VkCommandBuffer commands) const;
  // Both must have been submitted. Negative if `later` came first.
  double microseconds_until(const Timestamp& later) const;

 private:
  const Device& device_;
  Owned<VkQueryPool, &DeviceApi::DestroyQueryPool> pool_;
};

// The timestamps of one command buffer.
class Stopwatch {
 public:
  explicit Stopwatch(const Device& device) : device_(device) {}

  void before(VkCommandBuffer commands, const Specialization& kernel, uint64_t groups);
  void after(VkCommandBuffer commands);
  // Adds the times to the running profiles. The command buffer must have completed.
  void report();
  void clear() { kernels_.clear(); }

 private:
  static constexpr uint32_t kKernelsPerPool = 64;

  void stamp(VkCommandBuffer commands, uint32_t which);

  const Device& device_;
  std::vector<Owned<VkQueryPool, &DeviceApi::DestroyQueryPool>> pools_;
  std::vector<KernelTime> kernels_;
};

}  // namespace gpuops::vulkan
