// Queries one physical device, and decides what to enable on it.
#pragma once

#include <string>
#include <vector>

#include "vulkan/device/api.h"
#include "vulkan/device/device_info.h"

namespace gpuops::vulkan {

// Of every buffer.
constexpr VkBufferUsageFlags kBufferUsage =
    VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
    VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;

struct PhysicalDevice {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  DeviceInfo info;
  uint32_t queue_family = 0;
  VkPhysicalDeviceMemoryProperties memory{};
  bool portability_subset = false;
  bool reports_budget = false;
  uint64_t max_buffer_bytes = UINT64_MAX;
  uint32_t max_allocations = 0;
  uint32_t max_grid_width = 0;
  uint32_t default_subgroup_size = 0;
  uint32_t max_subgroups = 0;  // in a workgroup that asks for another size
  uint32_t timestamp_bits = 0;
};

PhysicalDevice inspect(VkInstance instance, const InstanceApi& api, VkPhysicalDevice handle,
                       int index);

// Creates a logical device with the required features and those in `physical.info.features`.
VkDevice create_device(const InstanceApi& api, const PhysicalDevice& physical);

}  // namespace gpuops::vulkan
