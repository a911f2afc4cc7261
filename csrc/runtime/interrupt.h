// Lets the embedding program stop a long op between its submissions, and go on while one waits.
#pragma once

#include <mutex>

#include "vulkan/platform.h"

namespace gpuops::runtime {

// `check` throws to stop the op. It may be called with a device's lock held, on any thread.
GPUOPS_API void set_interrupt_check(void (*check)());
void check_interrupt();

// `wait` locks a device's mutex that another thread holds. It must meanwhile let go of whatever
// the interrupt check takes.
GPUOPS_API void set_lock_wait(void (*wait)(std::recursive_mutex& mutex));
std::unique_lock<std::recursive_mutex> lock_device(std::recursive_mutex& mutex);

}  // namespace gpuops::runtime
