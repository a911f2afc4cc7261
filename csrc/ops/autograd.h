// What the differentiable ops share in autograd.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "ops/common.h"

namespace gpuops::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// `wants_grad` for an op that has a derivative, which torch.func cannot use.
bool needs_grad(const char* op, const Tensor& tensor);

// Whether something may be recording or replaying ops, so that memory must not be touched directly.
bool is_traced(const Tensor& tensor);

// Whether it lies on `device`, and neither a trace nor a forward derivative follows it.
bool is_plain(const Tensor& tensor, c10::Device device);

// Saved-tensor hooks switch off the version check that protects a saved tensor.
bool saved_tensor_hooks_active();

// Whether what forward saves of this input will be neither recorded nor handed to a hook.
bool saves_privately(const Tensor& input);

// Whether nothing but `tensor` can see its memory.
bool is_sole_owner(const Tensor& tensor);

// For a backward op, which refuses tensors that require grad even under create_graph.
template <class Compute>
auto without_grad(const Compute& compute) {
  const c10::NoGradGuard no_grad;
  return compute();
}

// Called in backward. Under create_graph, makes differentiating `gradient` raise.
Tensor without_second_derivative(const Tensor& gradient, const Tensor& upstream);

}  // namespace gpuops::ops
