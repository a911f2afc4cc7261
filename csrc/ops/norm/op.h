// Softmax and norms of rows on the device.
#pragma once

#include "ops/common.h"
#include "shaders/norm/parameters.h"

namespace gpuops::ops::norm {

namespace shader = shaders::norm;

// Rows are the last `length` elements of `values`. Tensors that the op does not use are undefined.
// See shaders/norm/parameters.h.
struct Problem {
  uint32_t op;
  int64_t length;
  Tensor values;
  Tensor gradient;  // only for backward
  Tensor weight;
  Tensor bias;
  Tensor means;
  Tensor scales;
  double epsilon = 0;
};

// The result, or the gradient of the input: contiguous, with the shape of `values`.
Tensor normalize_rows(const Problem& problem, at::ScalarType type);
// The gradients of the weight and the bias, as float32 [2, length].
Tensor weight_gradients(const Problem& problem);

}  // namespace gpuops::ops::norm
