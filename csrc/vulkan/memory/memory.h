// One allocation of device memory, kept within the device's limits.
#pragma once

#include "vulkan/device/device.h"

namespace gpuops::vulkan {

class Memory {
 public:
  // `next` extends VkMemoryAllocateInfo, to import or export the memory.
  Memory(const Device& device, uint64_t size, uint32_t type, const void* next);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  VkDeviceMemory handle() const { return handle_; }
  uint64_t size() const { return size_; }
  uint32_t type() const { return type_; }

 private:
  const Device& device_;
  uint64_t size_;
  uint32_t type_;
  VkDeviceMemory handle_ = VK_NULL_HANDLE;
};

}  // namespace gpuops::vulkan
