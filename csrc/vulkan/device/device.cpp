#include "vulkan/device/device.h"

#include "vulkan/device/instance.h"

namespace gpuops::vulkan {

Device::Device(const PhysicalDevice& physical)
    : physical_(physical),
      handle_(create_device(Instance::get().api(), physical)),
      api_(load_device_api(Instance::get().api(), handle_)) {}

Device::~Device() {
  api_.DestroyDevice(handle_, nullptr);
}

void Device::check(VkResult result, const char* call) const {
  if (result == VK_ERROR_DEVICE_LOST) lost_ = true;
  vulkan::check(lost_ ? VK_ERROR_DEVICE_LOST : result, call);
}

}  // namespace gpuops::vulkan
