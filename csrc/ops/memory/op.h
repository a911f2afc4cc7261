// Moving tensors between resident and ordinary memory.
#pragma once

#include <vector>

#include "ops/common.h"

namespace gpuops::ops {

// The tensor, or a copy of it if torch would read it slowly. It may be undefined.
Tensor readable(const Tensor& tensor);

// A copy between CPU tensors of which either may be memory for kernels only.
void copy_for_kernels(const Tensor& to, const Tensor& from);

// An index tensor's values in order, without a slow read of video memory. Waits for a CUDA tensor.
std::vector<int64_t> read_indices(const Tensor& indices);

}  // namespace gpuops::ops
