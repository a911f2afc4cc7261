// Scans, for other families too.
#pragma once

#include "ops/common.h"
#include "shaders/scan/combine.h"

namespace gpuops::ops::scan {

// Both are contiguous and of one shape. `combine` is one of shaders/scan/combine.h.
void launch_scan(const Tensor& source, const Tensor& result, int64_t dim, uint32_t combine);

// The row-major positions of the elements that are not zero. It waits for their number.
Tensor nonzero_positions(const Tensor& tensor);

}  // namespace gpuops::ops::scan
