// F.cross_entropy on the device. torch's composite takes what the fused loss cannot differentiate,
// and words the errors.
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

// Of a tensor whose classes are last, in float32 and with them where torch has them.
Tensor as_torch_takes(const Tensor& tensor) {
  return tensor.is_floating_point() ? tensor.to(at::kFloat).movedim(-1, tensor.dim() > 1 ? 1 : 0)
                                    : tensor;
}

int64_t version_of(const Tensor& tensor) {
  return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
}

// Autograd's own check, for a tensor that only create_graph needs.
void check_unchanged(const char* name, const c10::IValue& tensor, const c10::IValue& version) {
  TORCH_CHECK(tensor.isNone() || version_of(tensor.toTensor()) == version.toInt(),
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: the ",
              name, " of cross_entropy");
}

struct TorchCrossEntropy : torch::autograd::Function<TorchCrossEntropy> {
  static Tensor forward(AutogradContext* context, const Tensor& logits, const Tensor& target,
                        const Inputs& in, int64_t reduction) {
    context->saved_data["rest"] = c10::ivalue::Tuple::create(
        {target.detach(), or_none(in.weight), reduction, in.options.ignore_index,
         in.options.label_smoothing, version_of(target), version_of(in.weight)});
    Outputs outputs;
    return CrossEntropy::forward(context, logits, target, in, &outputs, {});
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const c10::ArrayRef<c10::IValue> rest = context->saved_data["rest"].toTupleRef().elements();
    variable_list gradients = c10::GradMode::is_enabled() && grads[0].defined()
                                  ? by_composite(context, rest, grads)
                                  : CrossEntropy::backward(context, std::move(grads));
    gradients.resize(4);
    return gradients;
  }

  // Under create_graph, the composite runs on the saved inputs, put back into the graph.
  static variable_list by_composite(AutogradContext* context, c10::ArrayRef<c10::IValue> rest,
                                    const variable_list& grads) {
    check_unchanged("target", rest[0], rest[5]);
    check_unchanged("weight", rest[1], rest[6]);
    const variable_list inputs{context->get_saved_variables()[0].detach(),
                               rest[0].toTensor().detach()};
    variable_list trained;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const torch::autograd::Edge& edge = torch::autograd::get_current_node()->next_edge(i);
      if (!edge.is_valid()) continue;
      torch::autograd::impl::set_gradient_edge(inputs[i], edge);
      trained.push_back(inputs[i]);
    }
    const OptionalTensor weight =
        rest[1].isNone() ? std::nullopt : OptionalTensor(rest[1].toTensor().to(at::kFloat));
    const Tensor loss = at::native::cross_entropy_loss_symint(
        as_torch_takes(inputs[0]), as_torch_takes(inputs[1]), weight, rest[2].toInt(),
        rest[3].toInt(), rest[4].toDouble());
    variable_list gradients = torch::autograd::grad({loss}, trained, grads, true, true);
    if (!inputs[0].requires_grad()) gradients.insert(gradients.begin(), Tensor());
    return gradients;
  }
};

bool is_target_for(const Tensor& logits, const Tensor& target, const c10::SymInt& ignore_index) {
  if (is_float_type(target.scalar_type()))
    return target.sizes() == logits.sizes() && ignore_index < 0;
  c10::DimVector rows(logits.sizes());
  rows.erase(rows.begin() + (logits.dim() > 1 ? 1 : 0));
  return (target.dtype() == at::kLong || target.dtype() == at::kByte) &&
         target.sizes().equals(rows);
}

Tensor cross_entropy_loss(const Tensor& logits, const Tensor& target,
                          const OptionalTensor& given_weight, int64_t reduction,
                          c10::SymInt ignore_index, double smoothing) {
  const Tensor weight = or_undefined(given_weight);
  const c10::Device device = logits.device();
  const bool autocast = at::autocast::is_autocast_enabled(device::kType);
  const at::ScalarType type = autocast ? at::kFloat : logits.scalar_type();
  const int64_t class_dim = logits.dim() > 1 ? 1 : 0;
  const bool fits = is_plain(logits, device) && is_plain(target, device) && logits.dim() > 0 &&
                    logits.numel() > 0 && is_float_type(logits.scalar_type()) &&
                    is_target_for(logits, target, ignore_index) && smoothing >= 0 && smoothing <= 1;
  if (!fits || (weight.defined() &&
                (!is_plain(weight, device) || weight.requires_grad() || weight.dtype() != type))) {
    return at::native::cross_entropy_loss_symint(logits, target, given_weight, reduction,
                                                 std::move(ignore_index), smoothing);
  }
  const auto classes_last = [&](const Tensor& tensor) {
    return tensor.is_floating_point() && tensor.dim() > 2 ? tensor.movedim(class_dim, -1) : tensor;
  };
  Inputs in{.logits = classes_last(logits),
            .target = classes_last(target),
            .weight = weight,
            .options = {.ignore_index = ignore_index.expect_int(),
                        .reduction = kReductions.at(reduction),
                        .label_smoothing = smoothing,
                        .logit_scale = 1,
                        .group = {"", 0, 1}}};
  in.general = needs_general_kernel(in);
  const bool differentiated =
      c10::GradMode::is_enabled() && (logits.requires_grad() || target.requires_grad());
  const Tensor loss = differentiated ? TorchCrossEntropy::apply(in.logits, in.target, in, reduction)
                                     : call_forward(in).loss;
  return loss.to(target.is_floating_point() ? c10::promoteTypes(type, target.scalar_type()) : type);
}

}  // namespace

DEVICE_KERNELS(m) {
  // The second is for inference_mode, which skips the first.
  for (const auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    m.library_for(key).impl("cross_entropy_loss", TORCH_FN(cross_entropy_loss));
  }
}

}  // namespace gpuops::ops::cross_entropy
