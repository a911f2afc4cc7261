// What a program that names the device without importing it is told.
#pragma once

#include "vulkan/platform.h"

namespace gpuops::device {

// Until the device is registered, "vulkan" is the name of a backend that torch is built without.
GPUOPS_API void explain_missing_device();

}  // namespace gpuops::device
