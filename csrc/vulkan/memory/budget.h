// What the driver says that this process may still allocate. Past that it may page, and not fail.
#pragma once

#include <optional>

#include "vulkan/device/physical_device.h"

namespace gpuops::vulkan {

// In the heap of a memory type. Nothing, if the driver does not tell.
std::optional<uint64_t> free_in_heap(const PhysicalDevice& physical, uint32_t type);
// In all the heaps that tensors go to.
std::optional<uint64_t> free_memory(const PhysicalDevice& physical);

}  // namespace gpuops::vulkan
