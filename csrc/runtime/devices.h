// Chooses the Vulkan device for a torch device, and acts on all that are open.
#pragma once

#include <c10/core/Device.h>

#include <string>
#include <vector>

#include "vulkan/device/device_info.h"
#include "vulkan/platform.h"

namespace gpuops::runtime {

class Context;

GPUOPS_API std::vector<vulkan::DeviceInfo> devices();

// Opens the device on first use. Throws an error that says what to install if there is none.
Context& context_for(c10::Device device);
GPUOPS_API const vulkan::DeviceInfo& device_info(c10::Device device);

// The Vulkan indices of `vulkan:0` and on: the best kind's devices, or the one GPUOPS_DEVICE names.
// Empty if there are none.
GPUOPS_API const std::vector<int>& torch_devices();

// Selects the device for CPU tensors.
GPUOPS_API void set_device(int index);
GPUOPS_API void wait_idle();
// The same, but it cannot be interrupted, and leaves any error for the next op to raise.
void drain();
// Waits, then raises any fault that a kernel recorded.
GPUOPS_API void synchronize();
GPUOPS_API void empty_cache();
// For exit: waits for the work in flight, and then lets only this thread start more.
GPUOPS_API void close_devices();

// Vulkan objects do not survive fork(), so a child must neither use nor free them.
GPUOPS_API bool in_forked_child();

GPUOPS_API void provoke_validation();

}  // namespace gpuops::runtime
