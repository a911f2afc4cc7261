// scaled_dot_product_attention's kernels, for arguments that have been checked.
#pragma once

#include "ops/common.h"

namespace gpuops::ops::sdpa {

// No tensor is empty. They are [sequence, head, position, item].
struct Problem {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  const Tensor& mask;  // undefined, or additive and broadcastable to the scores
  double dropout;
  bool causal;
  double scale;
};

// What the forward pass writes, and the backward pass reads.
struct Attended {
  Tensor result;
  Tensor log_sum_exp;
  Tensor seed;  // these two only with dropout
  Tensor offset;
};

struct Gradients {
  Tensor query;
  Tensor key;  // both may be undefined
  Tensor value;
  Tensor statistics;  // float32 [sequence, query head, query, 4]
  // If defined, zeroed float32 of the scores' shape. It gets their gradient, which is still to be
  // multiplied by column 2 of the statistics.
  Tensor scores;
};

void launch_forward(const Problem& problem, const Attended& attended);
void launch_backward(const Problem& problem, const Attended& attended, const Tensor& grad_result,
                     const Gradients& gradients);

}  // namespace gpuops::ops::sdpa
