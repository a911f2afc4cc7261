// The memory behind device tensors.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/Storage.h>

namespace gpuops::device {

// Allocates on this thread's device.
c10::Allocator* allocator();

// For the tensors that an op reads, and for those that it has written. See runtime/faults.h.
void heed_origin(const at::TensorBase& tensor);
void note_origin(const at::TensorBase& tensor);

// Keeps as many of the bytes as still fit.
void resize_storage(c10::StorageImpl& storage, size_t bytes);

}  // namespace gpuops::device
