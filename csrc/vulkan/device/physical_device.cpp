#include "vulkan/device/physical_device.h"

#include <algorithm>
#include <set>

#include "vulkan/device/cooperative_matrix.h"
#include "vulkan/memory/memory_types.h"
#include "vulkan/settings.h"

namespace gpuops::vulkan {
namespace {

constexpr const char* kPortabilitySubset = "VK_KHR_portability_subset";

// The feature structures, for querying and for enabling. It points into itself once chained.
struct FeatureChain {
  VkPhysicalDeviceFeatures2 core{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features v11{.sType =
                                           VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{.sType =
                                           VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceSubgroupSizeControlFeaturesEXT subgroups{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES_EXT};
  VkPhysicalDeviceShaderIntegerDotProductFeaturesKHR dot{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES_KHR};
#ifdef VK_KHR_shader_float_controls2
  VkPhysicalDeviceShaderFloatControls2FeaturesKHR controls{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT_CONTROLS_2_FEATURES_KHR};
#endif

  FeatureChain() {
    chain(core, v11);
    chain(core, v12);
  }
  FeatureChain(const FeatureChain&) = delete;
  FeatureChain& operator=(const FeatureChain&) = delete;

  std::vector<std::pair<const char*, VkBool32*>> required() {
    return {{"shaderInt64", &core.features.shaderInt64},
            {"storageBuffer16BitAccess", &v11.storageBuffer16BitAccess},
            {"storageBuffer8BitAccess", &v12.storageBuffer8BitAccess},
            {"bufferDeviceAddress", &v12.bufferDeviceAddress},
            {"timelineSemaphore", &v12.timelineSemaphore}};
  }
};

DeviceKind kind_of(VkPhysicalDeviceType type) {
  switch (type) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU:
      return DeviceKind::Discrete;
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU:
      return DeviceKind::Integrated;
    case VK_PHYSICAL_DEVICE_TYPE_CPU:
      return DeviceKind::Software;
    default:
      return DeviceKind::Virtual;
  }
}

std::set<std::string> extensions_of(const InstanceApi& api, VkPhysicalDevice handle) {
  std::set<std::string> names;
  for (const auto& extension : enumerate<VkExtensionProperties>([&](auto* count, auto* items) {
         api.EnumerateDeviceExtensionProperties(handle, nullptr, count, items);
       })) {
    names.insert(extension.extensionName);
  }
  return names;
}

void inspect_properties(const InstanceApi& api, PhysicalDevice& physical) {
  DeviceInfo& info = physical.info;
  VkPhysicalDeviceProperties2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceVulkan11Properties v11{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  VkPhysicalDeviceVulkan12Properties v12{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
  VkPhysicalDeviceExternalMemoryHostPropertiesEXT host{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
  VkPhysicalDeviceSubgroupSizeControlPropertiesEXT subgroups{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES_EXT};
  VkPhysicalDeviceShaderIntegerDotProductPropertiesKHR dot{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES_KHR};
  chain(all, v11);
  chain(all, v12);
  if (info.features.host_import) chain(all, host);
  if (info.features.full_subgroups) chain(all, subgroups);
  if (info.features.integer_dot) chain(all, dot);
  api.GetPhysicalDeviceProperties2(physical.handle, &all);

  const VkPhysicalDeviceLimits& limits = all.properties.limits;
  info.driver = std::string(v12.driverName) + " " + v12.driverInfo;
  std::ranges::copy(v11.deviceUUID, info.uuid.begin());
  info.max_allocation_bytes = v11.maxMemoryAllocationSize;
  info.host_import_alignment = host.minImportedHostPointerAlignment;
  info.driver_id = v12.driverID;
  info.subgroup_size = physical.default_subgroup_size = v11.subgroupSize;
  if ((subgroups.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0) {
    info.narrowest_subgroup = subgroups.minSubgroupSize;
    physical.max_subgroups = subgroups.maxComputeWorkgroupSubgroups;
  }
  info.quick_dot = dot.integerDotProduct4x8BitPackedSignedAccelerated != VK_FALSE;
  info.mixed_sign_dot = dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated != VK_FALSE;
  info.max_threads =
      std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]);
  info.max_shared_bytes = limits.maxComputeSharedMemorySize;
  info.timestamp_period_ns = limits.timestampPeriod;
  physical.max_allocations = limits.maxMemoryAllocationCount;
  physical.max_grid_width = limits.maxComputeWorkGroupCount[0];

  constexpr VkSubgroupFeatureFlags kSubgroupOperations = VK_SUBGROUP_FEATURE_ARITHMETIC_BIT |
                                                         VK_SUBGROUP_FEATURE_BALLOT_BIT |
                                                         VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  if ((v11.subgroupSupportedOperations & kSubgroupOperations) != kSubgroupOperations ||
      v11.subgroupSize < 4) {
    info.missing.emplace_back("subgroups of 4 or more with arithmetic, ballot and shuffle");
  }
  info.features.half_denormals &=
      v12.shaderDenormPreserveFloat16 != VK_FALSE &&
      v12.denormBehaviorIndependence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
  if (v12.shaderSignedZeroInfNanPreserveFloat32 == VK_FALSE) {
    info.missing.emplace_back("shaderSignedZeroInfNanPreserveFloat32");
  }
}

// 0 unless one of the vendors' extensions tells.
uint32_t count_cores(const InstanceApi& api, VkPhysicalDevice handle,
                     const std::set<std::string>& extensions) {
  VkPhysicalDeviceProperties2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
  VkPhysicalDeviceShaderCoreProperties2AMD amd{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
  VkPhysicalDeviceShaderCoreBuiltinsPropertiesARM arm{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_BUILTINS_PROPERTIES_ARM};
  if (extensions.contains(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) chain(all, nvidia);
  if (extensions.contains(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) chain(all, amd);
  if (extensions.contains(VK_ARM_SHADER_CORE_BUILTINS_EXTENSION_NAME)) chain(all, arm);
  api.GetPhysicalDeviceProperties2(handle, &all);
  return std::max({nvidia.shaderSMCount, amd.activeComputeUnitCount, arm.shaderCoreCount});
}

void inspect_vulkan13(const InstanceApi& api, uint32_t version, PhysicalDevice& physical) {
  VkPhysicalDeviceProperties2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceVulkan13Properties v13{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
  DeviceInfo& info = physical.info;
  if (version >= VK_API_VERSION_1_3) {
    chain(all, v13);
    api.GetPhysicalDeviceProperties2(physical.handle, &all);
    physical.max_buffer_bytes = v13.maxBufferSize;
    info.max_allocation_bytes = std::min(info.max_allocation_bytes, physical.max_buffer_bytes);
  }
  // Those kernels are SPIR-V 1.6, which needs Vulkan 1.3 and lets subgroups vary in size.
  info.features.cooperative_matrix2 &=
      v13.minSubgroupSize == info.subgroup_size && v13.maxSubgroupSize == info.subgroup_size;
}

// An extension does not promise any handle type. Pools cannot use dedicated allocations.
bool shares_buffers(const InstanceApi& api, VkPhysicalDevice handle,
                    VkExternalMemoryHandleTypeFlagBits type, VkExternalMemoryFeatureFlags wanted,
                    VkBufferCreateFlags flags = 0) {
  const VkPhysicalDeviceExternalBufferInfo buffer{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_BUFFER_INFO,
      .flags = flags,
      .usage = kBufferUsage,
      .handleType = type};
  VkExternalBufferProperties properties{.sType = VK_STRUCTURE_TYPE_EXTERNAL_BUFFER_PROPERTIES};
  api.GetPhysicalDeviceExternalBufferProperties(handle, &buffer, &properties);
  return (properties.externalMemoryProperties.externalMemoryFeatures &
          (wanted | VK_EXTERNAL_MEMORY_FEATURE_DEDICATED_ONLY_BIT)) == wanted;
}

bool exports_timelines(const InstanceApi& api, VkPhysicalDevice handle) {
  const VkSemaphoreTypeCreateInfo type{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                       .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkPhysicalDeviceExternalSemaphoreInfo semaphore{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_SEMAPHORE_INFO,
      .pNext = &type,
      .handleType = VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT};
  VkExternalSemaphoreProperties properties{.sType =
                                               VK_STRUCTURE_TYPE_EXTERNAL_SEMAPHORE_PROPERTIES};
  api.GetPhysicalDeviceExternalSemaphoreProperties(handle, &semaphore, &properties);
  return (properties.externalSemaphoreFeatures & VK_EXTERNAL_SEMAPHORE_FEATURE_EXPORTABLE_BIT) != 0;
}

void inspect_features(const InstanceApi& api, const std::set<std::string>& extensions,
                      PhysicalDevice& physical) {
  Features& features = physical.info.features;
  FeatureChain supported;
  if (features.full_subgroups && extensions.contains(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) {
    chain(supported.core, supported.subgroups);
  }
  if (features.integer_dot &&
      extensions.contains(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME)) {
    chain(supported.core, supported.dot);
  }
#ifdef VK_KHR_shader_float_controls2
  if (features.float_controls && extensions.contains(VK_KHR_SHADER_FLOAT_CONTROLS_2_EXTENSION_NAME))
    chain(supported.core, supported.controls);
#endif
  api.GetPhysicalDeviceFeatures2(physical.handle, &supported.core);
#ifdef VK_KHR_shader_float_controls2
  features.float_controls = supported.controls.shaderFloatControls2 != VK_FALSE;
#else
  features.float_controls = false;
#endif
  for (const auto& [name, present] : supported.required()) {
    if (*present == VK_FALSE) physical.info.missing.emplace_back(name);
  }

  features.host_import =
      features.host_import && extensions.contains(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME) &&
      shares_buffers(api, physical.handle, VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT,
                     VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT);
  features.external_memory =
      features.external_memory && extensions.contains(VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME) &&
      extensions.contains(VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME) &&
      shares_buffers(
          api, physical.handle, VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT,
          VK_EXTERNAL_MEMORY_FEATURE_EXPORTABLE_BIT | VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT) &&
      exports_timelines(api, physical.handle);
  // Sparse buffers serve only to join imported memory.
  features.sparse_binding =
      features.sparse_binding && features.external_memory &&
      supported.core.features.sparseBinding != VK_FALSE &&
      shares_buffers(api, physical.handle, VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT,
                     VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT,
                     VK_BUFFER_CREATE_SPARSE_BINDING_BIT);
  features.full_subgroups =
      (supported.subgroups.computeFullSubgroups & supported.subgroups.subgroupSizeControl) != 0;
  features.integer_dot = supported.dot.shaderIntegerDotProduct != VK_FALSE;
  physical.portability_subset = extensions.contains(kPortabilitySubset);
  physical.reports_budget = extensions.contains(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
}

// Prefers a family without graphics, whose work does not queue behind the desktop's.
void choose_queue_family(const InstanceApi& api, PhysicalDevice& physical) {
  const auto families = enumerate<VkQueueFamilyProperties>([&](auto* count, auto* items) {
    api.GetPhysicalDeviceQueueFamilyProperties(physical.handle, count, items);
  });
  const auto score = [](const VkQueueFamilyProperties& family) {
    if ((family.queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) return 0;
    return (family.queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0 ? 2 : 1;
  };
  const auto best = std::ranges::max_element(families, {}, score);
  if (best == families.end() || score(*best) == 0) {
    physical.info.missing.emplace_back("a compute queue");
    return;
  }
  physical.queue_family = static_cast<uint32_t>(best - families.begin());
  physical.timestamp_bits = best->timestampValidBits;
  physical.info.features.timestamps &= best->timestampValidBits > 0;
  physical.info.features.sparse_binding &= (best->queueFlags & VK_QUEUE_SPARSE_BINDING_BIT) != 0;
}

// Each query comes only if its feature is still on, so this also avoids one that crashes.
Features all_but_disabled() {
  Features features;
  const auto switches = features.by_name();
  for (const auto& known : switches) *known.second = true;
  for (const std::string& name : environment_list("GPUOPS_DISABLE")) {
    const auto found = std::ranges::find(switches, name, &std::pair<std::string, bool*>::first);
    if (found == switches.end()) {
      std::string message = "gpuops: GPUOPS_DISABLE names '" + name + "'; the features are:";
      for (const auto& known : switches) message += " " + known.first;
      throw Error(message);
    }
    *found->second = false;
  }
  return features;
}

}  // namespace

const char* to_string(DeviceKind kind) {
  constexpr std::array kNames{"discrete", "integrated", "virtual", "software"};
  return kNames.at(static_cast<size_t>(kind));
}

std::vector<std::pair<std::string, bool*>> Features::by_name() {
  return {{"unified_memory", &unified_memory},
          {"host_import", &host_import},
          {"mapped_video", &mapped_video},
          {"external_memory", &external_memory},
          {"sparse_binding", &sparse_binding},
          {"full_subgroups", &full_subgroups},
          {"native_half", &native_half},
          {"concurrent_groups", &concurrent_groups},
          {"integer_dot", &integer_dot},
          {"cooperative_matrix", &cooperative_matrix},
          {"bfloat16_matrices", &bfloat16_matrices},
          {"cooperative_matrix2", &cooperative_matrix2},
          {"float_controls", &float_controls},
          {"half_denormals", &half_denormals},
          {"timestamps", &timestamps}};
}

PhysicalDevice inspect(VkInstance instance, const InstanceApi& api, VkPhysicalDevice handle,
                       int index) {
  PhysicalDevice physical{.handle = handle};
  VkPhysicalDeviceProperties basic{};
  api.GetPhysicalDeviceProperties(handle, &basic);
  DeviceInfo& info = physical.info;
  info.index = index;
  info.name = basic.deviceName;
  info.kind = kind_of(basic.deviceType);
  info.vendor = basic.vendorID;
  info.api_version = std::to_string(VK_API_VERSION_MAJOR(basic.apiVersion)) + "." +
                     std::to_string(VK_API_VERSION_MINOR(basic.apiVersion)) + "." +
                     std::to_string(VK_API_VERSION_PATCH(basic.apiVersion));
  if (basic.apiVersion < VK_API_VERSION_1_2) {
    info.missing.emplace_back("Vulkan 1.2");
    return physical;
  }
  const std::set<std::string> extensions = extensions_of(api, handle);
  info.features = all_but_disabled();
  inspect_features(api, extensions, physical);
  inspect_properties(api, physical);
  inspect_vulkan13(api, basic.apiVersion, physical);
  choose_queue_family(api, physical);
  info.cores = count_cores(api, handle, extensions);
  tune(info);
  if (info.subgroup_size != physical.default_subgroup_size) {
    info.max_threads = std::min(info.max_threads, info.subgroup_size * physical.max_subgroups);
  }
  api.GetPhysicalDeviceMemoryProperties(handle, &physical.memory);
  describe_memory(physical.memory, info);
  inspect_cooperative_matrices(instance, api, handle, extensions, info);
  return physical;
}

VkDevice create_device(const InstanceApi& api, const PhysicalDevice& physical) {
  const Features& features = physical.info.features;
  FeatureChain enabled;
  for (const auto& feature : enabled.required()) *feature.second = VK_TRUE;
  enabled.core.features.sparseBinding = features.sparse_binding ? VK_TRUE : VK_FALSE;

  std::vector<const char*> extensions;
  if (physical.portability_subset) extensions.push_back(kPortabilitySubset);
  if (features.host_import) extensions.push_back(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
  if (features.external_memory) {
    extensions.push_back(VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME);
    extensions.push_back(VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME);
  }
  if (features.full_subgroups) {
    extensions.push_back(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME);
    enabled.subgroups.computeFullSubgroups = enabled.subgroups.subgroupSizeControl = VK_TRUE;
    chain(enabled.core, enabled.subgroups);
  }
  if (features.integer_dot) {
    extensions.push_back(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME);
    enabled.dot.shaderIntegerDotProduct = VK_TRUE;
    chain(enabled.core, enabled.dot);
  }
#ifdef VK_KHR_shader_float_controls2
  if (features.float_controls) {
    extensions.push_back(VK_KHR_SHADER_FLOAT_CONTROLS_2_EXTENSION_NAME);
    enabled.controls.shaderFloatControls2 = VK_TRUE;
    chain(enabled.core, enabled.controls);
  }
#endif

  CooperativeMatrixFeatures matrices;
  matrices.enable(physical.info, enabled.core, enabled.v12, extensions);

  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = physical.queue_family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo create{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                  .pNext = &enabled.core,
                                  .queueCreateInfoCount = 1,
                                  .pQueueCreateInfos = &queue,
                                  .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                  .ppEnabledExtensionNames = extensions.data()};
  VkDevice device = VK_NULL_HANDLE;
  check(api.CreateDevice(physical.handle, &create, nullptr, &device), "vkCreateDevice");
  return device;
}

}  // namespace gpuops::vulkan
