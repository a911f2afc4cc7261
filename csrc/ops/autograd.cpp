#include "ops/autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include "interop/resident.h"
#include "ops/checks.h"

namespace gpuops::ops {
namespace {

struct NoSecondDerivative : torch::autograd::Function<NoSecondDerivative> {
  static Tensor forward(AutogradContext* /*context*/, const Tensor& gradient,
                        const Tensor& /*anchor*/, const Tensor& /*upstream*/) {
    return gradient.detach();
  }

  static variable_list backward(AutogradContext* /*context*/, const variable_list& /*grads*/) {
    TORCH_CHECK(false,
                "gpuops' losses, int8_linear, int4_linear, rms_norm, gated_activation, "
                "gated_delta_rule and attention with sinks "
                "have no second derivative; use torch.nn.functional to differentiate twice");
  }
};

}  // namespace

bool needs_grad(const char* op, const Tensor& tensor) {
  if (!wants_grad(op, tensor)) return false;
  TORCH_CHECK(!tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper), op,
              " cannot be differentiated by torch.func, which takes no C++ autograd function; use "
              "torch.autograd.grad or backward");
  return true;
}

bool is_traced(const Tensor& tensor) {
  return at::isTensorSubclassLike(tensor);
}

bool is_plain(const Tensor& tensor, c10::Device device) {
  return !is_traced(tensor) && !tensor._fw_grad(0).defined() && tensor.device() == device;
}

bool saved_tensor_hooks_active() {
  return at::SavedTensorDefaultHooks::get_hooks().has_value();
}

bool saves_privately(const Tensor& input) {
  return !saved_tensor_hooks_active() && !is_traced(input);
}

bool is_sole_owner(const Tensor& tensor) {
  // A storage's Python wrapper lives as long as the storage, even once nothing refers to it.
  const c10::Storage& storage = tensor.storage();
  const bool idle_wrapper = storage.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference();
  return storage.use_count() == (idle_wrapper ? 2 : 1) && interop::owns_its_memory(tensor);
}

Tensor without_second_derivative(const Tensor& gradient, const Tensor& upstream) {
  if (!c10::GradMode::is_enabled()) return gradient;
  // The anchor ties the error to the loss's inputs, so that no route to them can bypass it. Saving
  // an output for this would leak the graph whenever a checkpoint stops its recomputation early.
  const Tensor anchor = upstream.detach();
  torch::autograd::impl::set_gradient_edge(anchor, {torch::autograd::get_current_node(), 0});
  return NoSecondDerivative::apply(gradient, anchor, upstream);
}

}  // namespace gpuops::ops
