// Asks a driver for the exact arithmetic that it can give, and that GLSL cannot ask for by device.
#pragma once

#include <span>
#include <vector>

#include "vulkan/device/device_info.h"

namespace gpuops::vulkan {

// With `half_denormals`, unpackHalf2x16 then keeps them. With `float_controls`, GLSL's functions
// and a subgroup's sums keep infinities, NaN and the sign of 0, as plain operators always do.
std::vector<uint32_t> with_float_controls(std::span<const uint32_t> spirv,
                                          const DeviceInfo& device);

}  // namespace gpuops::vulkan
