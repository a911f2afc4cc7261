#include "vulkan/device.h"

#include <bit>
#include <climits>

#include "vulkan/instance.h"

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

std::optional<uint32_t> Device::memory_type(uint32_t allowed, VkMemoryPropertyFlags required,
                                            VkMemoryPropertyFlags preferred,
                                            VkMemoryPropertyFlags avoided) const {
  // Types with any other flag (protected, AMD's device-coherent) need features that are off.
  constexpr VkMemoryPropertyFlags kOrdinary =
      VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
      VK_MEMORY_PROPERTY_HOST_COHERENT_BIT | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  std::optional<uint32_t> best;
  int best_score = INT_MIN;
  for (uint32_t i = 0; i < physical_.memory.memoryTypeCount; ++i) {
    const VkMemoryPropertyFlags flags = physical_.memory.memoryTypes[i].propertyFlags;
    if ((allowed >> i & 1) == 0 || (flags & required) != required || (flags & ~kOrdinary) != 0) {
      continue;
    }
    const int score = std::popcount(flags & preferred) - std::popcount(flags & avoided);
    if (score > best_score) {
      best = i;
      best_score = score;
    }
  }
  return best;
}

}  // namespace gpuops::vulkan
