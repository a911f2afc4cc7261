// Harmless mistakes, made to prove that the validation layer is listening.
#pragma once

#include "vulkan/queue.h"

namespace gpuops::vulkan {

// One for each kind of check that GPUOPS_VALIDATE turned on.
void provoke_validation(const Device& device, Queue& queue);

}  // namespace gpuops::vulkan
