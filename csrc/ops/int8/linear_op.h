// The parts of int8_linear that its source files share.
#pragma once

#include "ops/int8/packed.h"

namespace gpuops::ops::int8 {

// `x` is either floating, or undefined with `packed_x` in its place.
struct Linear {
  Tensor x;
  Packed packed_x;
  Packed weight;
  int64_t columns;
  Tensor bias;
};

// Fills `result`, [M, N]. The arguments have been checked.
void launch_linear(const Linear& linear, const Tensor& result);

}  // namespace gpuops::ops::int8
