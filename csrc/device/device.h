// The `vulkan` torch device, as the Python module sees it.
#pragma once

#include <c10/core/Device.h>

#include <map>
#include <string>

#include "vulkan/platform.h"

namespace gpuops::device {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

// Gives torch the device's guard, hooks, allocator, profiler and kernels. Until then torch knows
// nothing of it, so another extension can have torch's one private device.
GPUOPS_API void register_device();

// How often each ATen op has run on the CPU.
GPUOPS_API std::map<std::string, int64_t> fallbacks();

// The share of a device's memory that its tensors may reserve, from 0 to 1.
GPUOPS_API double memory_fraction(c10::DeviceIndex index);
GPUOPS_API void set_memory_fraction(c10::DeviceIndex index, double fraction);

// This thread's device.
c10::Device current();
// `device`, with this thread's index if it has none.
c10::Device resolved(std::optional<c10::Device> device);

// Parts of `register_device`.
void register_guard();
void register_allocator();
void register_profiler();

}  // namespace gpuops::device
