// GPU time of each dispatch, and of single moments, from timestamp queries.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "vulkan/device/device.h"
#include "vulkan/platform.h"
#include "vulkan/queue/kernel.h"

namespace gpuops::vulkan {

// Moments are on the system's clock.
struct KernelTime {
  std::string name;
  double gpu_us;  // NaN on a device without timestamps
  uint32_t threads;
  uint64_t groups;
  int device;  // its index in Vulkan
  uint64_t label;
  int64_t recording_began_ns;
  int64_t recording_ended_ns;
  int64_t start_ns;
};

// Profiles nest. `start` returns the mark that `stop` takes; `stop` returns the kernels that were
// retired in between.
GPUOPS_API size_t start_profile();
GPUOPS_API std::vector<KernelTime> stop_profile(size_t mark);
bool profiling();
// For the kernels that this thread records from now on. At first it is 0.
void label_kernels(uint64_t label);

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

// Puts one queue's timestamps on the system's clock, which Vulkan does only by an extension. Work
// starts after its submission and ends before the host sees that, so each wait corrects the clock.
class HostClock {
 public:
  // The start of work that has just been seen to complete.
  int64_t place(const Device& device, int64_t submitted_ns, uint64_t first_ticks,
                int64_t duration_ns);

 private:
  struct Placed {
    uint64_t first_ticks;
    int64_t start_ns;
    int64_t end_ns;
  };

  std::optional<Placed> last_;
};

// The timestamps of one command buffer.
class Stopwatch {
 public:
  explicit Stopwatch(const Device& device) : device_(device) {}

  void before(VkCommandBuffer commands, const Specialization& kernel, uint64_t groups);
  void after(VkCommandBuffer commands);
  void note_submission();
  // Adds the times to the running profiles. The command buffer must have completed.
  void report(HostClock& clock);
  void clear() { kernels_.clear(); }

 private:
  static constexpr uint32_t kKernelsPerPool = 64;

  void stamp(VkCommandBuffer commands, uint32_t which);
  void read_times(HostClock& clock);

  const Device& device_;
  std::vector<Owned<VkQueryPool, &DeviceApi::DestroyQueryPool>> pools_;
  std::vector<KernelTime> kernels_;
  int64_t submitted_ns_ = 0;
};

}  // namespace gpuops::vulkan
