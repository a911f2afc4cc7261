// The gated delta rule as its kernels see it.
#pragma once

#include "ops/common.h"

namespace gpuops::ops::delta_rule {

// The inputs, or their gradients.
struct Operands {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor g;
  Tensor beta;
  Tensor state;  // the first. Undefined stands for zeros, or for a gradient that is not wanted
};

struct Problem : Operands {
  double scale;
  bool normalizes;
};

// The results, or their gradients.
struct Results {
  Tensor output;
  Tensor state;  // the last. Its gradient may be undefined
};

// kernels.cpp: the arguments have been checked, and none is empty.
void launch_forward(const Problem& problem, const Results& results);
void launch_backward(const Problem& problem, const Results& upstream, const Operands& gradients);

}  // namespace gpuops::ops::delta_rule
