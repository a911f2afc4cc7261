// ATen's layer norm and RMS norm, with their gradients.
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include "device/registration.h"
#include "ops/checks.h"
#include "ops/norm/op.h"
#include "runtime/devices.h"

namespace gpuops::ops::norm {
namespace {

using at::IntArrayRef;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

// Its `x` has the normalized dimensions as one.
Problem checked(const Tensor& input, IntArrayRef shape, const OptionalTensor& weight,
                const OptionalTensor& bias) {
  const int64_t leading = input.dim() - std::ssize(shape);
  TORCH_CHECK(!shape.empty() && leading >= 0 && input.sizes().slice(leading) == shape,
              "Given normalized_shape=", shape, ", expected input with shape [*, ",
              c10::Join(", ", shape), "], but got input of size", input.sizes());
  TORCH_CHECK(input.is_floating_point(), "Expected a floating input to normalize, got ",
              dtype_name(input.scalar_type()));
  for (const OptionalTensor& parameter : {weight, bias}) {
    if (!parameter || !parameter->defined()) continue;
    TORCH_CHECK(parameter->sizes() == shape && parameter->is_floating_point(),
                "Expected weight and bias to be floating and of normalized_shape ", shape,
                ", but got ", dtype_name(parameter->scalar_type()), " of shape ",
                parameter->sizes());
  }
  // Lavapipe ends a thread's loops after 65,535 steps in all.
  const bool short_loops = runtime::device_info(input.device()).tuning.short_loops;
  device::decline_if(c10::multiply_integers(shape) > (short_loops ? 1 << 24 : kMaxDimension));
  return {.x = input.flatten(leading), .weight = or_undefined(weight), .bias = or_undefined(bias)};
}

Triple normalized(Problem problem, const Tensor& input, IntArrayRef shape, double epsilon,
                  bool centered) {
  c10::DimVector sizes(input.sizes());
  std::fill(sizes.end() - std::ssize(shape), sizes.end(), 1);
  const auto statistic = [&] {
    Tensor result = at::empty(sizes, input.options().dtype(at::kFloat));
    return input.numel() == 0 ? result.zero_() : result;
  };
  problem.eps = epsilon;
  problem.scales = statistic();
  if (centered) problem.means = statistic();
  const Tensor result = at::empty(input.sizes(), input.options());
  if (input.numel() > 0) launch_norm(problem, result);
  return {result, problem.means, problem.scales};
}

Triple layer_norm(const Tensor& input, IntArrayRef shape, const OptionalTensor& weight,
                  const OptionalTensor& bias, double epsilon) {
  return normalized(checked(input, shape, weight, bias), input, shape, epsilon, true);
}

std::tuple<Tensor, Tensor> rms_norm(const Tensor& input, IntArrayRef shape,
                                    const OptionalTensor& weight, std::optional<double> epsilon) {
  const auto [result, means, scales] =
      normalized(checked(input, shape, weight, {}), input, shape,
                 epsilon.value_or(std::numeric_limits<float>::epsilon()), false);
  return {result, scales};
}

// Without `means`, that of an RMS norm.
Triple layer_norm_backward(const Tensor& gradient, const Tensor& input, IntArrayRef shape,
                           const Tensor& means, const Tensor& scales, const OptionalTensor& weight,
                           const OptionalTensor& bias, std::array<bool, 3> wanted) {
  Problem problem = checked(input, shape, weight, bias);
  TORCH_CHECK(gradient.sizes() == input.sizes(), "Expected a gradient of shape ", input.sizes(),
              ", got ", gradient.sizes());
  problem.upstream = gradient.to(input.dtype()).reshape(problem.x.sizes());
  const auto statistic = [&](const Tensor& saved) {
    TORCH_CHECK(saved.numel() * problem.x.size(-1) == input.numel(),
                "Expected a statistic for each row, got shape ", saved.sizes());
    return saved.to(at::kFloat);
  };
  problem.scales = statistic(scales);
  if (means.defined()) problem.means = statistic(means);
  const auto gradient_of = [&](const Tensor& parameter) {
    Tensor result = at::empty(shape, (parameter.defined() ? parameter : input).options());
    return input.numel() == 0 ? result.zero_() : result;
  };
  const Tensor of_input = at::empty(input.sizes(), input.options());
  const std::array others{gradient_of(problem.weight),
                          gradient_of(std::exchange(problem.bias, {}))};
  if (input.numel() > 0)
    launch_norm(problem, of_input, {others.data(), wanted[2] ? 2U : wanted[1] ? 1U : 0U});
  return {wanted[0] ? of_input : Tensor(), wanted[1] ? others[0] : Tensor(),
          wanted[2] ? others[1] : Tensor()};
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& gradient, const Tensor& input,
                                             IntArrayRef shape, const Tensor& scales,
                                             const OptionalTensor& weight,
                                             std::array<bool, 2> wanted) {
  const Triple all = layer_norm_backward(gradient, input, shape, {}, scales, weight, {},
                                         {wanted[0], wanted[1], false});
  return {std::get<0>(all), std::get<1>(all)};
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("native_layer_norm", &layer_norm);
  m.add("native_layer_norm_backward", &layer_norm_backward);
  m.add("_fused_rms_norm", &rms_norm);
  m.add("_fused_rms_norm_backward", &rms_norm_backward);
}

}  // namespace gpuops::ops::norm
