// F.cross_entropy on the device: the fused loss for rows of logits with class indices, and torch's
// composite for the other forms.
#include <ATen/autocast_mode.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss_native.h>
#include <torch/csrc/autograd/autograd.h>

#include "device/device.h"
#include "device/registration.h"
#include "ops/loss/autograd.h"

namespace gpuops::ops::cross_entropy {
namespace {

// In the order of at::Reduction.
constexpr std::array kReductions{"none", "mean", "sum"};

struct TorchCrossEntropy : torch::autograd::Function<TorchCrossEntropy> {
  static Tensor forward(AutogradContext* context, const Tensor& logits, const Inputs& in,
                        int64_t reduction) {
    context->saved_data["rest"] =
        c10::ivalue::Tuple::create({in.target, or_none(in.weight), reduction,
                                    in.options.ignore_index, in.options.label_smoothing});
    Outputs outputs;
    return CrossEntropy::forward(context, logits, in, &outputs);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    if (!c10::GradMode::is_enabled() || !grads[0].defined()) {
      return CrossEntropy::backward(context, std::move(grads));
    }
    // Under create_graph, the composite runs on the saved logits, put back into the graph.
    const Tensor logits = context->get_saved_variables()[0].detach();
    torch::autograd::impl::set_gradient_edge(logits,
                                             torch::autograd::get_current_node()->next_edge(0));
    const c10::ArrayRef<c10::IValue> rest = context->saved_data["rest"].toTupleRef().elements();
    const OptionalTensor weight =
        rest[1].isNone() ? std::nullopt : OptionalTensor(rest[1].toTensor().to(at::kFloat));
    const Tensor loss =
        at::native::cross_entropy_loss_symint(logits.to(at::kFloat), rest[0].toTensor(), weight,
                                              rest[2].toInt(), rest[3].toInt(), rest[4].toDouble());
    return {torch::autograd::grad({loss}, {logits}, grads, true, true)[0], Tensor(), Tensor()};
  }
};

bool is_plain(const Tensor& tensor, c10::Device device) {
  return !is_traced(tensor) && !tensor._fw_grad(0).defined() && tensor.device() == device;
}

Tensor cross_entropy_loss(const Tensor& logits, const Tensor& target,
                          const OptionalTensor& given_weight, int64_t reduction,
                          c10::SymInt ignore_index, double smoothing) {
  const Tensor weight = or_undefined(given_weight);
  const c10::Device device = logits.device();
  const at::ScalarType type =
      at::autocast::is_autocast_enabled(device::kType) ? at::kFloat : logits.scalar_type();
  const bool fits = is_plain(logits, device) && is_plain(target, device) && logits.dim() == 2 &&
                    logits.numel() > 0 && is_float_type(logits.scalar_type()) &&
                    target.dtype() == at::kLong && target.dim() == 1 &&
                    target.size(0) == logits.size(0) && smoothing >= 0 && smoothing <= 1;
  if (!fits || (weight.defined() &&
                (!is_plain(weight, device) || weight.requires_grad() || weight.dtype() != type))) {
    return at::native::cross_entropy_loss_symint(logits, target, given_weight, reduction,
                                                 std::move(ignore_index), smoothing);
  }
  const Inputs in{.logits = logits,
                  .target = target,
                  .weight = weight,
                  .options = {.ignore_index = ignore_index.expect_int(),
                              .reduction = kReductions.at(reduction),
                              .label_smoothing = smoothing,
                              .logit_scale = 1,
                              .group = {"", 0, 1}}};
  const bool differentiated = c10::GradMode::is_enabled() && logits.requires_grad();
  return (differentiated ? TorchCrossEntropy::apply(logits, in, reduction) : call_forward(in).loss)
      .to(type);
}

}  // namespace

DEVICE_KERNELS(m) {
  // The second is for inference_mode, which skips the first.
  for (const auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    m.library_for(key).impl("cross_entropy_loss", TORCH_FN(cross_entropy_loss));
  }
}

}  // namespace gpuops::ops::cross_entropy
