#include "vulkan/device/cooperative_matrix.h"

#include <utility>

#include "vulkan/queue/kernel.h"

namespace gpuops::vulkan {

#ifdef VK_KHR_shader_bfloat16

namespace {

std::vector<VkCooperativeMatrixPropertiesKHR> list_shapes(VkInstance instance,
                                                          VkPhysicalDevice handle) {
  const auto query = reinterpret_cast<PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR>(
      open_loader()(instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  if (query == nullptr) return {};
  return enumerate<VkCooperativeMatrixPropertiesKHR>(
      [&](auto* count, auto* items) { query(handle, count, items); },
      {.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR});
}

bool sums_in_32_bits(const VkCooperativeMatrixPropertiesKHR& entry, VkComponentTypeKHR element) {
  const VkComponentTypeKHR sum = element == VK_COMPONENT_TYPE_SINT8_KHR
                                     ? VK_COMPONENT_TYPE_SINT32_KHR
                                     : VK_COMPONENT_TYPE_FLOAT32_KHR;
  return entry.AType == element && entry.BType == element && entry.CType == sum &&
         entry.ResultType == sum && entry.saturatingAccumulation == VK_FALSE;
}

// The largest that the KHR kernels can use.
MatrixShape subgroup_shape(const std::vector<VkCooperativeMatrixPropertiesKHR>& entries,
                           VkComponentTypeKHR element) {
  MatrixShape best;
  for (const auto& entry : entries) {
    const MatrixShape shape{.m = entry.MSize, .n = entry.NSize, .k = entry.KSize};
    const auto fits = [](uint32_t side) { return side == 8 || side == 16; };
    const bool usable =
        fits(shape.m) && fits(shape.n) &&
        (fits(shape.k) || (shape.k == 32 && element == VK_COMPONENT_TYPE_SINT8_KHR));
    if (usable && entry.scope == VK_SCOPE_SUBGROUP_KHR && sums_in_32_bits(entry, element) &&
        shape.m * shape.n * shape.k > best.m * best.n * best.k) {
      best = shape;
    }
  }
  return best;
}

}  // namespace

void inspect_cooperative_matrices(VkInstance instance, const InstanceApi& api,
                                  VkPhysicalDevice handle, const std::set<std::string>& extensions,
                                  DeviceInfo& info) {
  const bool wants_nv2 = std::exchange(info.features.cooperative_matrix2, false);
  const bool wants_bfloat16 = std::exchange(info.features.bfloat16_matrices, false);
  if (!std::exchange(info.features.cooperative_matrix, false) || !is_built("cooperative_matrix") ||
      !extensions.contains(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) {
    return;
  }
  CooperativeMatrixFeatures supported;
  VkPhysicalDeviceFeatures2 core{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan12Features v12{.sType =
                                           VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  chain(core, v12);
  chain(core, supported.khr);
  if (wants_bfloat16 && extensions.contains(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME))
    chain(core, supported.bfloat16);
  if (wants_nv2 && extensions.contains(VK_NV_COOPERATIVE_MATRIX_2_EXTENSION_NAME))
    chain(core, supported.nv2);
  api.GetPhysicalDeviceFeatures2(handle, &core);
  if ((supported.khr.cooperativeMatrix & v12.shaderFloat16 & v12.vulkanMemoryModel &
       v12.vulkanMemoryModelDeviceScope) == 0) {
    return;
  }

  const auto shapes = list_shapes(instance, handle);
  info.float16_shape = subgroup_shape(shapes, VK_COMPONENT_TYPE_FLOAT16_KHR);
  if (supported.bfloat16.shaderBFloat16CooperativeMatrix != VK_FALSE && is_built("bfloat16")) {
    info.bfloat16_shape = subgroup_shape(shapes, VK_COMPONENT_TYPE_BFLOAT16_KHR);
  }
  if (v12.shaderInt8 != VK_FALSE)
    info.int8_shape = subgroup_shape(shapes, VK_COMPONENT_TYPE_SINT8_KHR);
  info.features.cooperative_matrix = info.float16_shape.m != 0;
  info.features.bfloat16_matrices = info.features.cooperative_matrix && info.bfloat16_shape.m != 0;
  info.features.cooperative_matrix2 = info.features.cooperative_matrix &&
                                      is_built("cooperative_matrix2") &&
                                      supported.nv2.cooperativeMatrixConversions != VK_FALSE;
}

void CooperativeMatrixFeatures::enable(const DeviceInfo& info, VkPhysicalDeviceFeatures2& core,
                                       VkPhysicalDeviceVulkan12Features& v12,
                                       std::vector<const char*>& extensions) {
  if (!info.features.cooperative_matrix) return;
  extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  khr.cooperativeMatrix = v12.shaderFloat16 = v12.vulkanMemoryModel = VK_TRUE;
  chain(core, khr);
  // Once the memory model is on, the loss's atomics need its device scope.
  v12.vulkanMemoryModelDeviceScope = VK_TRUE;
  if (info.int8_shape.m != 0) v12.shaderInt8 = VK_TRUE;
  if (info.bfloat16_shape.m != 0) {
    extensions.push_back(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME);
    bfloat16.shaderBFloat16Type = bfloat16.shaderBFloat16CooperativeMatrix = VK_TRUE;
    chain(core, bfloat16);
  }
  if (!info.features.cooperative_matrix2) return;
  extensions.push_back(VK_NV_COOPERATIVE_MATRIX_2_EXTENSION_NAME);
  nv2.cooperativeMatrixConversions = VK_TRUE;
  maintenance4.maintenance4 = VK_TRUE;  // SPIR-V 1.6 specializes the workgroup size through it
  chain(core, nv2);
  chain(core, maintenance4);
}

#else

void inspect_cooperative_matrices(VkInstance /*instance*/, const InstanceApi& /*api*/,
                                  VkPhysicalDevice /*handle*/,
                                  const std::set<std::string>& /*extensions*/, DeviceInfo& info) {
  info.features.cooperative_matrix = info.features.cooperative_matrix2 = false;
  info.features.bfloat16_matrices = false;
}

void CooperativeMatrixFeatures::enable(const DeviceInfo& /*info*/,
                                       VkPhysicalDeviceFeatures2& /*core*/,
                                       VkPhysicalDeviceVulkan12Features& /*v12*/,
                                       std::vector<const char*>& /*extensions*/) {}

#endif

}  // namespace gpuops::vulkan
