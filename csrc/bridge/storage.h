// Whether a real tensor's memory can be touched without a crash.
#pragma once

#include <ATen/core/TensorBase.h>

namespace gpuops::bridge {

// False once the storage has been shrunk, as FSDP does to the parameters that it has sharded.
bool lies_within_storage(const at::TensorBase& tensor);

}  // namespace gpuops::bridge
