// The autograd node that fused_cross_entropy and the device's F.cross_entropy share.
#pragma once

#include "ops/autograd.h"
#include "ops/loss/op.h"

namespace gpuops::ops::cross_entropy {

// Forward only reads. Backward overwrites the logits if by then it alone can see them.
struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static Tensor forward(AutogradContext* context, const Tensor& logits, const Inputs& in,
                        Outputs* outputs);
  static variable_list backward(AutogradContext* context, variable_list grads);
};

}  // namespace gpuops::ops::cross_entropy
