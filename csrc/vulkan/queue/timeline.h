// A timeline semaphore.
#pragma once

#include "vulkan/device/device.h"

namespace gpuops::vulkan {

class Timeline {
 public:
  Timeline(const Device& device, bool exportable);

  VkSemaphore handle() const { return semaphore_.get(); }
  uint64_t value() const;
  void wait(uint64_t target) const;
  // Moves it from the host, and never throws: it serves a device that is lost.
  void force(uint64_t target) const;
  // The caller owns the descriptor.
  int export_fd() const;

 private:
  const Device& device_;
  Owned<VkSemaphore, &DeviceApi::DestroySemaphore> semaphore_;
};

}  // namespace gpuops::vulkan
