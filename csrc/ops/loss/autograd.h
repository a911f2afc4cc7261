// The loss's autograd node, which the device's F.cross_entropy uses too.
#pragma once

#include "ops/autograd.h"
#include "ops/loss/op.h"

namespace gpuops::ops::cross_entropy {

// In a single pass, forward leaves the gradient in the logits, and backward only scales it if it
// must. Otherwise forward only reads, and backward overwrites the logits if by then it alone can
// see them. The loss is the only output, since compiled autograd refuses any that has no gradient.
struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static Tensor forward(AutogradContext* context, const Tensor& logits, const Tensor& target,
                        const Inputs& in, Outputs* outputs, std::optional<SinglePass> single_pass);
  static variable_list backward(AutogradContext* context, variable_list grads);
};

}  // namespace gpuops::ops::cross_entropy
