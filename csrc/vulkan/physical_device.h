// Queries one physical device, and decides what to enable on it.
#pragma once

#include <string>
#include <vector>

#include "vulkan/api.h"
#include "vulkan/device_info.h"

namespace gpuops::vulkan {

struct PhysicalDevice {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  DeviceInfo info;
  uint32_t queue_family = 0;
  VkPhysicalDeviceMemoryProperties memory{};
  bool portability_subset = false;
};

PhysicalDevice inspect(VkInstance instance, const InstanceApi& api, VkPhysicalDevice handle,
                       int index);

// Creates a logical device with the required features and those in `physical.info.features`.
VkDevice create_device(const InstanceApi& api, const PhysicalDevice& physical);

}  // namespace gpuops::vulkan
