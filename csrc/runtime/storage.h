// Whether a real tensor's memory can be touched without a crash.
#pragma once

#include <ATen/core/TensorBase.h>

namespace gpuops::runtime {

// Only an expanded tensor can have more, and no op over it would end.
constexpr int64_t kMaxElements = int64_t{1} << 40;

// False once the storage has been shrunk, as FSDP does to the parameters that it has sharded.
bool lies_within_storage(const at::TensorBase& tensor);

}  // namespace gpuops::runtime
