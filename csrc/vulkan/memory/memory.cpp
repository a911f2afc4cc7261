#include "vulkan/memory/memory.h"

namespace gpuops::vulkan {

Memory::Memory(const Device& device, uint64_t size, uint32_t type, const void* next)
    : device_(device), size_(size), type_(type) {
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .pNext = next,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo info{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                  .pNext = &flags,
                                  .allocationSize = size,
                                  .memoryTypeIndex = type};
  // Past either limit the call is invalid, so a driver need not fail it.
  const PhysicalDevice& physical = device.physical();
  const uint32_t heap = physical.memory.memoryTypes[type].heapIndex;
  const bool allowed = device.allocations_++ < physical.max_allocations &&
                       size <= physical.memory.memoryHeaps[heap].size;
  const VkResult result =
      allowed ? device.api().AllocateMemory(device.handle(), &info, nullptr, &handle_)
              : VK_ERROR_OUT_OF_DEVICE_MEMORY;
  if (result != VK_SUCCESS) --device.allocations_;
  check(result, "vkAllocateMemory");
}

Memory::~Memory() {
  device_.api().FreeMemory(device_.handle(), handle_, nullptr);
  --device_.allocations_;
}

}  // namespace gpuops::vulkan
