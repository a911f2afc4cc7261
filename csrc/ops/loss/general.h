// The loss for probability targets, and for logits whose classes lie apart in memory. As everywhere
// below the public ops, classes are the last dimension.
#pragma once

#include "ops/autograd.h"
#include "ops/loss/op.h"

namespace gpuops::ops::cross_entropy {

// What backward needs beside the inputs.
struct GeneralState {
  Tensor rows;  // float32 [rows, 3], or [rows, 0] where there are few classes
  Tensor denominator;
};

// general_kernels.cpp: on real and checked tensors with at least one logit.

// With a `grad_scale`, it leaves the gradient times that in the logits.
void launch_general_loss(const Inputs& in, std::optional<double> grad_scale, const Tensor& loss,
                         const GeneralState& state, const Tensor& stats);
// `gradient` may be the logits. Either gradient may be undefined; the target's is float32.
void launch_general_gradients(const Tensor& upstream, const Inputs& in, const GeneralState& state,
                              const Tensor& gradient, const Tensor& target_gradient);
void launch_general_rescale(const Tensor& upstream, const Tensor& stored, double grad_scale);

// general_op.cpp

// Otherwise the kernels for contiguous rows and class numbers serve.
bool needs_general_kernel(const Inputs& in);
Outputs call_general(const Inputs& in, std::optional<double> grad_scale,
                     GeneralState* state = nullptr);

// With a `grad_scale`, forward leaves the gradient in the logits. Otherwise backward overwrites
// them if by then it alone can see them.
struct GeneralCrossEntropy : torch::autograd::Function<GeneralCrossEntropy> {
  static Tensor forward(AutogradContext* context, const Tensor& logits, const Tensor& target,
                        const Inputs& in, Outputs* outputs, std::optional<double> grad_scale);
  static variable_list backward(AutogradContext* context, variable_list grads);
};

}  // namespace gpuops::ops::cross_entropy
