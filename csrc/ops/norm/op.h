// The one kernel behind rms_norm and torch's layer and RMS norms. See shaders/norm/norm.glsl.
#pragma once

#include "ops/common.h"

namespace gpuops::ops::norm {

// Rows are the last dimension of `x`. Tensors that a call does not have are undefined.
struct Problem {
  Tensor x;
  Tensor weight;
  double eps = 0;
  double weight_offset = 0;
  Tensor upstream;  // only for backward
  Tensor bias;      // only for forward
  Tensor scales;    // float32, one for each row: forward writes them, and backward reads them
  Tensor means;     // likewise, and they make it a layer norm
};

// `result` is contiguous and not empty. In backward it is the gradient of `x`, and `gradients` are
// none, the weight's, or that and the bias's.
void launch_norm(const Problem& problem, const Tensor& result, at::TensorList gradients = {});

}  // namespace gpuops::ops::norm
