// Moving tensors between resident and ordinary memory.
#pragma once

#include <vector>

#include "ops/common.h"

namespace gpuops::ops {

// An index tensor's values in order, without a slow read of video memory. Waits for a CUDA tensor.
std::vector<int64_t> read_indices(const Tensor& indices);

}  // namespace gpuops::ops
