// The Vulkan C API as function tables, filled from a loader that is opened on first use.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace gpuops::vulkan {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Any call may run out of memory. `thrower` then throws what the runtime's user wants to catch,
// which must derive from this too. The default is an Error.
struct OutOfMemory {};
void on_out_of_memory(void (*thrower)(const std::string& message));
[[noreturn]] void throw_out_of_memory(const std::string& message);

// Throws if `result` is a failure.
void check(VkResult result, const char* call);

// clang-format off
#define GPUOPS_INSTANCE_FUNCTIONS(X) \
  X(CreateDebugUtilsMessengerEXT) \
  X(CreateDevice) \
  X(EnumerateDeviceExtensionProperties) \
  X(EnumeratePhysicalDevices) \
  X(GetDeviceProcAddr) \
  X(GetPhysicalDeviceExternalBufferProperties) \
  X(GetPhysicalDeviceExternalSemaphoreProperties) \
  X(GetPhysicalDeviceFeatures2) \
  X(GetPhysicalDeviceImageFormatProperties) \
  X(GetPhysicalDeviceMemoryProperties) \
  X(GetPhysicalDeviceMemoryProperties2) \
  X(GetPhysicalDeviceProperties) \
  X(GetPhysicalDeviceProperties2) \
  X(GetPhysicalDeviceQueueFamilyProperties)

#define GPUOPS_DEVICE_FUNCTIONS(X) \
  X(AllocateCommandBuffers) \
  X(AllocateDescriptorSets) \
  X(AllocateMemory) \
  X(BeginCommandBuffer) \
  X(BindBufferMemory) \
  X(BindImageMemory) \
  X(CmdBindDescriptorSets) \
  X(CmdBindPipeline) \
  X(CmdCopyBuffer) \
  X(CmdDispatch) \
  X(CmdExecuteCommands) \
  X(CmdFillBuffer) \
  X(CmdPipelineBarrier) \
  X(CmdPushConstants) \
  X(CmdResetQueryPool) \
  X(CmdUpdateBuffer) \
  X(CmdWriteTimestamp) \
  X(CreateBuffer) \
  X(CreateCommandPool) \
  X(CreateComputePipelines) \
  X(CreateDescriptorPool) \
  X(CreateDescriptorSetLayout) \
  X(CreateImage) \
  X(CreateImageView) \
  X(CreatePipelineLayout) \
  X(CreateQueryPool) \
  X(CreateSemaphore) \
  X(CreateShaderModule) \
  X(DestroyBuffer) \
  X(DestroyCommandPool) \
  X(DestroyDescriptorPool) \
  X(DestroyDescriptorSetLayout) \
  X(DestroyDevice) \
  X(DestroyImage) \
  X(DestroyImageView) \
  X(DestroyPipeline) \
  X(DestroyPipelineLayout) \
  X(DestroyQueryPool) \
  X(DestroySemaphore) \
  X(DestroyShaderModule) \
  X(EndCommandBuffer) \
  X(FlushMappedMemoryRanges) \
  X(FreeMemory) \
  X(GetBufferDeviceAddress) \
  X(GetBufferMemoryRequirements) \
  X(GetDeviceQueue) \
  X(GetImageMemoryRequirements) \
  X(GetMemoryFdKHR) \
  X(GetMemoryHostPointerPropertiesEXT) \
  X(GetQueryPoolResults) \
  X(GetSemaphoreCounterValue) \
  X(GetSemaphoreFdKHR) \
  X(InvalidateMappedMemoryRanges) \
  X(MapMemory) \
  X(QueueBindSparse) \
  X(QueueSubmit) \
  X(ResetCommandPool) \
  X(SignalSemaphore) \
  X(UpdateDescriptorSets) \
  X(WaitSemaphores)
// clang-format on

#define GPUOPS_DECLARE_FUNCTION(name) PFN_vk##name name = nullptr;

// A function of an extension that is not enabled stays null.
struct InstanceApi {
  GPUOPS_INSTANCE_FUNCTIONS(GPUOPS_DECLARE_FUNCTION)
};

struct DeviceApi {
  GPUOPS_DEVICE_FUNCTIONS(GPUOPS_DECLARE_FUNCTION)
};

#undef GPUOPS_DECLARE_FUNCTION

// Opens the loader, or throws an Error that says what to install.
PFN_vkGetInstanceProcAddr open_loader();
InstanceApi load_instance_api(VkInstance instance);
DeviceApi load_device_api(const InstanceApi& instance, VkDevice device);

extern const char* const kInstallAdvice;

// Puts `link` at the front of the pNext chain of `head`.
template <class Head, class Link>
void chain(Head& head, Link& link) {
  link.pNext = const_cast<void*>(static_cast<const void*>(head.pNext));
  head.pNext = &link;
}

// Runs Vulkan's two-call idiom: `query(&count, items)`.
template <class Item, class Query>
std::vector<Item> enumerate(const Query& query, const Item& blank = {}) {
  uint32_t count = 0;
  query(&count, static_cast<Item*>(nullptr));
  std::vector<Item> items(count, blank);
  query(&count, items.data());
  items.resize(count);
  return items;
}

}  // namespace gpuops::vulkan
