// F.group_norm with the channels last. torch's own derivative would copy the input and the gradient
// into the other format, which the kernels do not need.
#include <ATen/ops/group_norm_native.h>
#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_group_norm_backward.h>
#include <torch/csrc/autograd/autograd.h>

#include "device/registration.h"
#include "ops/autograd.h"

namespace gpuops::ops::channel_norm {
namespace {

int64_t count_places(const Tensor& x) {
  return x.numel() / x.size(0) / x.size(1);
}

std::tuple<Tensor, Tensor, Tensor> normalize(const Tensor& x, const Tensor& weight,
                                             const Tensor& bias, int64_t groups, double epsilon) {
  return at::native_group_norm(x, weight, bias, x.size(0), x.size(1), count_places(x), groups,
                               epsilon);
}

struct GroupNorm : torch::autograd::Function<GroupNorm> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const Tensor& bias, int64_t groups, double epsilon) {
    const auto [y, means, spreads] = normalize(x, weight, bias, groups, epsilon);
    context->save_for_backward({x, weight, bias, means, spreads});
    context->saved_data["epsilon"] = epsilon;
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved[0];
    const int64_t groups = saved[3].size(1);
    const std::array wanted{context->needs_input_grad(0), context->needs_input_grad(1),
                            context->needs_input_grad(2)};
    variable_list gradients(5);
    if (!c10::GradMode::is_enabled()) {
      std::tie(gradients[0], gradients[1], gradients[2]) =
          at::native_group_norm_backward(upstream[0], x, saved[3], saved[4], saved[1], x.size(0),
                                         x.size(1), count_places(x), groups, wanted);
      return gradients;
    }
    // For a second derivative, torch's. The aliases stop it here, should one input lead to another.
    const variable_list inputs{x.alias(), saved[1].alias(), saved[2].alias()};
    const Tensor y = std::get<0>(normalize(inputs[0].contiguous(), inputs[1], inputs[2], groups,
                                           context->saved_data["epsilon"].toDouble()));
    for (size_t i = 0; i < 3; ++i) {
      if (wanted[i])
        gradients[i] = torch::autograd::grad({y}, {inputs[i]}, upstream, true, true)[0];
    }
    return gradients;
  }
};

// torch's composite takes all else, and words the errors.
Tensor group_norm(const Tensor& x, int64_t groups, const OptionalTensor& given_weight,
                  const OptionalTensor& given_bias, double epsilon, bool uses_cudnn) {
  const Tensor weight = or_undefined(given_weight);
  const Tensor bias = or_undefined(given_bias);
  const auto fits = [&](const Tensor& parameter) {
    return parameter.defined() && is_plain(parameter, x.device()) &&
           parameter.sizes() == at::IntArrayRef{x.size(1)};
  };
  if (is_plain(x, x.device()) && x.suggest_memory_format() != at::MemoryFormat::Contiguous &&
      x.numel() > 0 && is_float_type(x.scalar_type()) && groups > 0 && x.size(1) % groups == 0 &&
      fits(weight) && fits(bias)) {
    return GroupNorm::apply(x, weight, bias, groups, epsilon);
  }
  return at::native::group_norm(x, groups, given_weight, given_bias, epsilon, uses_cudnn);
}

}  // namespace

DEVICE_KERNELS(m) {
  // The second is for inference_mode, which skips the first.
  for (const auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1})
    m.library_for(key).impl("group_norm", TORCH_FN(group_norm));
}

}  // namespace gpuops::ops::channel_norm
