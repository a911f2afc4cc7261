// Reductions on the device.
#pragma once

#include <bitset>

#include "ops/aten/reduce/plan.h"
#include "ops/common.h"

namespace gpuops::ops::reduce {

using Dims = std::bitset<64>;

struct Reduction {
  uint32_t op;
  double divisor = 1;   // of a sum or a variance
  double exponent = 0;  // of a POWER_NORM
};

// `result`, and `second` if it is defined, are contiguous and have the kept dimensions in order.
void launch_reduction(const Reduction& reduction, const Tensor& values, Dims reduced,
                      const Tensor& result, const Tensor& second = {});

}  // namespace gpuops::ops::reduce
