#include "vulkan/memory/memory_types.h"

#include <algorithm>

namespace gpuops::vulkan {
namespace {

using Flags = VkMemoryPropertyFlags;
constexpr Flags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr Flags kVisible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT;
constexpr Flags kCoherent = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr Flags kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
constexpr Flags kMapped = kVisible | kCoherent;

struct Wish {
  Flags required;
  std::vector<std::pair<Flags, bool>> ranked;  // whether each flag is wanted, the weightiest first
};

Wish wish_for(const Features& features, Placement placement) {
  Wish host{kMapped, {{kCached, true}, {kLocal, false}}};
  switch (placement) {
    case Placement::Host:
      return host;
    case Placement::Staging:
      return {kVisible, {{kCached, true}, {kCoherent, true}, {kLocal, false}}};
    case Placement::Resident:
      // An APU's own heap is write-combined, and torch reads resident tensors there.
      if (features.unified_memory) return {kMapped, {{kCached, true}, {kLocal, true}}};
      return features.mapped_video ? Wish{kMapped | kLocal, {{kCached, true}}} : host;
    default:
      return {features.unified_memory ? 0 : kLocal, {{kLocal, true}, {kVisible, false}}};
  }
}

uint64_t largest_heap(const VkPhysicalDeviceMemoryProperties& memory, Flags required) {
  uint64_t bytes = 0;
  for (uint32_t i = 0; i < memory.memoryTypeCount; ++i) {
    const auto [flags, heap] = memory.memoryTypes[i];
    if ((flags & required) == required) bytes = std::max(bytes, memory.memoryHeaps[heap].size);
  }
  return bytes;
}

}  // namespace

std::vector<uint32_t> memory_types(const VkPhysicalDeviceMemoryProperties& memory,
                                   const Features& features, Placement placement,
                                   uint32_t allowed) {
  const Wish wish = wish_for(features, placement);
  std::vector<std::pair<uint32_t, uint32_t>> candidates;  // the wishes missed, and the type
  for (uint32_t i = 0; i < memory.memoryTypeCount; ++i) {
    const Flags flags = memory.memoryTypes[i].propertyFlags;
    // Types with any other flag (protected, AMD's device-coherent) need features that are off.
    const bool ordinary = (flags & ~(kLocal | kMapped | kCached)) == 0;
    if ((allowed >> i & 1) == 0 || !ordinary || (flags & wish.required) != wish.required) continue;
    uint32_t missed = 0;
    for (const auto& [flag, wanted] : wish.ranked) {
      missed = 2 * missed + (((flags & flag) != 0) == wanted ? 0 : 1);
    }
    candidates.emplace_back(missed, i);
  }
  std::ranges::sort(candidates);
  std::vector<uint32_t> types;
  uint32_t heaps = 0;
  for (const auto& [missed, type] : candidates) {
    const uint32_t heap = 1U << memory.memoryTypes[type].heapIndex;
    if ((heaps & heap) == 0 && (types.empty() || features.unified_memory)) types.push_back(type);
    heaps |= heap;
  }
  return types;
}

void describe_memory(const VkPhysicalDeviceMemoryProperties& memory, DeviceInfo& device) {
  Features& features = device.features;
  // An APU's own heap may be a small carve-out of memory that it reads just as quickly.
  device.memory_bytes = 0;
  for (const uint32_t type : memory_types(memory, features, Placement::Video))
    device.memory_bytes += memory.memoryHeaps[memory.memoryTypes[type].heapIndex].size;
  // Without resizable BAR only a 256 MiB window is mappable, which is no home for tensors.
  features.mapped_video &=
      largest_heap(memory, kLocal | kMapped) >= largest_heap(memory, kLocal) / 2;
  const std::vector<uint32_t> resident = memory_types(memory, features, Placement::Resident);
  device.reads_resident_quickly = features.unified_memory && !resident.empty() &&
                                  (memory.memoryTypes[resident[0]].propertyFlags & kCached) != 0;
}

}  // namespace gpuops::vulkan
