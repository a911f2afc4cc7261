// Which of a device's memory types serve each purpose. Pure, so that tests can describe devices.
#pragma once

#include "vulkan/device/api.h"
#include "vulkan/device/device_info.h"

namespace gpuops::vulkan {

enum class Placement : uint8_t {
  Video,     // the device's own memory
  Exported,  // the same, shareable by file descriptor
  Resident,  // mapped, and as quick as can be for kernels
  Host,      // mapped system memory
  Staging,   // the same, cached by the CPU even if that takes Buffer::flush and invalidate
};

// The `allowed` types to try in turn, each in another heap. Mapped ones are coherent, except for
// staging. Only unified memory has a second choice: a discrete GPU would slow down without a word.
std::vector<uint32_t> memory_types(const VkPhysicalDeviceMemoryProperties& memory,
                                   const Features& features, Placement placement,
                                   uint32_t allowed = ~0U);

// Sets `memory_bytes`, `mapped_video` and `reads_resident_quickly`, given the other features.
void describe_memory(const VkPhysicalDeviceMemoryProperties& memory, DeviceInfo& device);

}  // namespace gpuops::vulkan
