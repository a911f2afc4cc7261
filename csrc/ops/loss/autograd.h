// What the loss's autograd nodes and the device's F.cross_entropy share.
#pragma once

#include "ops/autograd.h"
#include "ops/loss/op.h"

namespace gpuops::ops::cross_entropy {

// In backward, whether the saved logits can take their gradient. If so, it marks them as changed.
bool may_overwrite(AutogradContext* context, const Tensor& logits, const Tensor& upstream);
// Raises in a single pass's second backward. Only the node may hold the last saved tensor.
variable_list saved_for_only_backward(AutogradContext* context);
// False on the device, where comparing would take a wait. The kernel compares instead.
bool is_known_to_equal(const Tensor& upstream, double scale);

// Forward only reads. Backward overwrites the logits if by then it alone can see them.
struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static Tensor forward(AutogradContext* context, const Tensor& logits, const Inputs& in,
                        Outputs* outputs);
  static variable_list backward(AutogradContext* context, variable_list grads);
};

}  // namespace gpuops::ops::cross_entropy
