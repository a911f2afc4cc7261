// Frees another API from waiting for ever on a timeline of a lost device.
#pragma once

#include <atomic>
#include <memory>

#include "vulkan/queue/timeline.h"

namespace gpuops::vulkan {

// A thread does it, since the caller may by then be blocked in that API. The device and the
// timeline must last as long as the process.
class LossWatch {
 public:
  // `warning` goes to stderr when the waiter is freed, as nothing can be thrown at it.
  LossWatch(const Device& device, const Timeline& timeline, const char* warning);

  // The other API now waits for the timeline to reach `value`.
  void expect(uint64_t value) { expected_->store(value, std::memory_order_relaxed); }

 private:
  std::shared_ptr<std::atomic<uint64_t>> expected_;
};

}  // namespace gpuops::vulkan
