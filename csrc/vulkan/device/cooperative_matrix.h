// The cooperative-matrix extensions. They need Vulkan headers from 1.4.311 on; a build with older
// ones reports none of them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "vulkan/device/api.h"
#include "vulkan/device/device_info.h"

namespace gpuops::vulkan {

// Fills in the shapes, if the matrix features are still on, and turns off those that are absent.
void inspect_cooperative_matrices(VkInstance instance, const InstanceApi& api,
                                  VkPhysicalDevice handle, const std::set<std::string>& extensions,
                                  DeviceInfo& info);

// The feature structures, which must outlive vkCreateDevice.
struct CooperativeMatrixFeatures {
  void enable(const DeviceInfo& info, VkPhysicalDeviceFeatures2& core,
              VkPhysicalDeviceVulkan12Features& v12, std::vector<const char*>& extensions);

#ifdef VK_KHR_shader_bfloat16
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR khr{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceCooperativeMatrix2FeaturesNV nv2{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_2_FEATURES_NV};
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat16{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR};
  VkPhysicalDeviceMaintenance4Features maintenance4{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_FEATURES};
#endif
};

}  // namespace gpuops::vulkan
