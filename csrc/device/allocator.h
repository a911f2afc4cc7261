// The memory behind device tensors.
#pragma once

#include <c10/core/Storage.h>

namespace gpuops::device {

// Allocates on this thread's device.
c10::Allocator* allocator();

// Keeps as many of the bytes as still fit.
void resize_storage(c10::StorageImpl& storage, size_t bytes);

}  // namespace gpuops::device
