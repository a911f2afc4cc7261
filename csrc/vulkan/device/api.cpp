#include "vulkan/device/api.h"

#include <atomic>
#include <cstdlib>
#include <string>

#include "vulkan/platform.h"

namespace gpuops::vulkan {
namespace {

std::atomic<void (*)(const std::string&)> out_of_memory_thrower{nullptr};

}  // namespace

const char* const kInstallAdvice =
    "Install the Vulkan loader and your GPU's Vulkan 1.2 driver (Debian and Ubuntu: `apt install "
    "libvulkan1 mesa-vulkan-drivers`, which includes the software driver lavapipe; NVIDIA's comes "
    "with its display driver; macOS needs MoltenVK), then check with `python -m gpuops`.";

void on_out_of_memory(void (*thrower)(const std::string& message)) {
  out_of_memory_thrower = thrower;
}

void throw_out_of_memory(const std::string& message) {
  if (const auto thrower = out_of_memory_thrower.load()) thrower(message);
  throw Error(message);
}

void check(VkResult result, const char* call) {
  if (result >= VK_SUCCESS) return;
  const std::string prefix = std::string("gpuops: ") + call;
  switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY:
      throw_out_of_memory(prefix + " ran out of host memory");
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
    case VK_ERROR_TOO_MANY_OBJECTS:
      throw_out_of_memory(prefix + " ran out of device memory");
    case VK_ERROR_DEVICE_LOST:
      throw Error(prefix + " found the Vulkan device lost (a GPU reset?); restart the process");
    default:
      throw Error(prefix + " failed with VkResult " + std::to_string(result));
  }
}

PFN_vkGetInstanceProcAddr open_loader() {
  std::vector names(platform::vulkan_loaders().begin(), platform::vulkan_loaders().end());
  if (const char* fallback = std::getenv("GPUOPS_VULKAN_LOADER")) names.push_back(fallback);
  for (const char* name : names) {
    void* library = platform::open_library(name);
    if (library == nullptr) continue;
    if (void* entry = platform::find_symbol(library, "vkGetInstanceProcAddr")) {
      return reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry);
    }
  }
  throw Error(std::string("gpuops: cannot open the Vulkan loader, ") + names.front() + ". " +
              kInstallAdvice);
}

InstanceApi load_instance_api(VkInstance instance) {
  const auto find = open_loader();
  InstanceApi api;
#define GPUOPS_LOAD(name) api.name = reinterpret_cast<PFN_vk##name>(find(instance, "vk" #name));
  GPUOPS_INSTANCE_FUNCTIONS(GPUOPS_LOAD)
#undef GPUOPS_LOAD
  return api;
}

DeviceApi load_device_api(const InstanceApi& instance, VkDevice device) {
  const auto find = instance.GetDeviceProcAddr;
  DeviceApi api;
#define GPUOPS_LOAD(name) api.name = reinterpret_cast<PFN_vk##name>(find(device, "vk" #name));
  GPUOPS_DEVICE_FUNCTIONS(GPUOPS_LOAD)
#undef GPUOPS_LOAD
  return api;
}

}  // namespace gpuops::vulkan
