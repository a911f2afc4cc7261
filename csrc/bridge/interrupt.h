// Lets the embedding program stop a long op between its submissions.
#pragma once

#include "vulkan/platform.h"

namespace gpuops::bridge {

// `check` throws to stop the op. It may be called with a device's lock held, on any thread.
GPUOPS_API void set_interrupt_check(void (*check)());
void check_interrupt();

}  // namespace gpuops::bridge
