// ATen's softmax, layer norm and RMS norm, with their gradients.
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include "device/registration.h"
#include "ops/norm/op.h"

namespace gpuops::ops::norm {
namespace {

using at::IntArrayRef;
using device::decline_if;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

// Along any dimension, by way of a copy in which that is the last.
Tensor soft(uint32_t op, const Tensor& values, const Tensor& gradient, int64_t dim,
            at::ScalarType type) {
  decline_if(!values.is_floating_point() || !is_float_type(type));
  dim = c10::maybe_wrap_dim(dim, values.dim());
  const int64_t length = values.dim() == 0 ? 1 : values.size(dim);
  if (dim + 1 >= values.dim()) return normalize_rows({op, length, values, gradient}, type);
  const Tensor moved = gradient.defined() ? gradient.transpose(dim, -1) : gradient;
  return normalize_rows({op, length, values.transpose(dim, -1), moved}, type)
      .transpose(dim, -1)
      .contiguous();
}

template <uint32_t Op>
Tensor softmax(const Tensor& self, int64_t dim, bool to_float) {
  return soft(Op, self, {}, dim, to_float ? at::kFloat : self.scalar_type());
}

template <uint32_t Op>
Tensor softmax_backward(const Tensor& gradient, const Tensor& result, int64_t dim,
                        at::ScalarType input_type) {
  decline_if(gradient.sizes() != result.sizes() || gradient.dtype() != result.dtype());
  return soft(Op, result, gradient, dim, input_type);
}

Problem checked(uint32_t op, const Tensor& input, IntArrayRef shape, const OptionalTensor& weight,
                const OptionalTensor& bias) {
  const int64_t leading = input.dim() - std::ssize(shape);
  TORCH_CHECK(!shape.empty() && leading >= 0 && input.sizes().slice(leading) == shape,
              "Given normalized_shape=", shape, ", expected input with shape [*, ",
              c10::Join(", ", shape), "], but got input of size", input.sizes());
  TORCH_CHECK(input.is_floating_point(), "Expected a floating input to normalize, got ",
              dtype_name(input.scalar_type()));
  Problem problem{op, c10::multiply_integers(shape), input,
                  {}, or_undefined(weight),          or_undefined(bias)};
  for (const Tensor* parameter : {&problem.weight, &problem.bias}) {
    TORCH_CHECK(
        !parameter->defined() || (parameter->sizes() == shape && parameter->is_floating_point()),
        "Expected weight and bias to be floating and of normalized_shape ", shape, ", but got ",
        dtype_name(parameter->scalar_type()), " of shape ", parameter->sizes());
  }
  return problem;
}

// One float32 for each row, with the input's number of dimensions.
Tensor statistic(const Tensor& input, IntArrayRef shape) {
  c10::DimVector sizes(input.sizes());
  std::fill(sizes.end() - std::ssize(shape), sizes.end(), 1);
  Tensor result = at::empty(sizes, input.options().dtype(at::kFloat));
  return input.numel() == 0 ? result.zero_() : result;
}

Triple layer_norm(const Tensor& input, IntArrayRef shape, const OptionalTensor& weight,
                  const OptionalTensor& bias, double epsilon) {
  Problem problem = checked(shader::LAYER_NORM, input, shape, weight, bias);
  problem.means = statistic(input, shape);
  problem.scales = statistic(input, shape);
  problem.epsilon = epsilon;
  return {normalize_rows(problem, input.scalar_type()), problem.means, problem.scales};
}

std::tuple<Tensor, Tensor> rms_norm(const Tensor& input, IntArrayRef shape,
                                    const OptionalTensor& weight, std::optional<double> epsilon) {
  Problem problem = checked(shader::RMS_NORM, input, shape, weight, {});
  problem.scales = statistic(input, shape);
  problem.epsilon = epsilon.value_or(std::numeric_limits<float>::epsilon());
  return {normalize_rows(problem, input.scalar_type()), problem.scales};
}

Triple gradients(Problem problem, const Tensor& gradient, IntArrayRef shape,
                 std::array<bool, 3> wanted) {
  const Tensor& input = problem.values;
  TORCH_CHECK(gradient.sizes() == input.sizes(), "Expected a gradient of shape ", input.sizes(),
              ", got ", gradient.sizes());
  problem.gradient = gradient.to(input.dtype());
  for (Tensor* saved : {&problem.means, &problem.scales}) {
    if (!saved->defined()) continue;
    TORCH_CHECK(saved->numel() * problem.length == input.numel(),
                "Expected a statistic for each row, got shape ", saved->sizes());
    *saved = saved->to(at::kFloat);
  }
  const Tensor bias = std::exchange(problem.bias, {});
  const Tensor both = wanted[1] || wanted[2] ? weight_gradients(problem) : Tensor();
  const auto part = [&](int64_t index, const Tensor& parameter) {
    if (!wanted[index + 1]) return Tensor();
    return both[index].view(shape).to((parameter.defined() ? parameter : input).dtype(), false,
                                      true);
  };
  return {wanted[0] ? normalize_rows(problem, input.scalar_type()) : Tensor(),
          part(0, problem.weight), part(1, bias)};
}

Triple layer_norm_backward(const Tensor& gradient, const Tensor& input, IntArrayRef shape,
                           const Tensor& means, const Tensor& scales, const OptionalTensor& weight,
                           const OptionalTensor& bias, std::array<bool, 3> wanted) {
  Problem problem = checked(shader::LAYER_NORM, input, shape, weight, bias);
  problem.means = means;
  problem.scales = scales;
  return gradients(problem, gradient, shape, wanted);
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& gradient, const Tensor& input,
                                             IntArrayRef shape, const Tensor& scales,
                                             const OptionalTensor& weight,
                                             std::array<bool, 2> wanted) {
  Problem problem = checked(shader::RMS_NORM, input, shape, weight, {});
  problem.scales = scales;
  const Triple all = gradients(problem, gradient, shape, {wanted[0], wanted[1], false});
  return {std::get<0>(all), std::get<1>(all)};
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("_softmax", &softmax<shader::SOFTMAX>);
  m.derive("_softmax", {"_softmax.out"});
  m.add("_log_softmax", &softmax<shader::LOG_SOFTMAX>);
  m.derive("_log_softmax", {"_log_softmax.out"});
  m.add("_softmax_backward_data", &softmax_backward<shader::SOFTMAX>);
  m.add("_log_softmax_backward_data", &softmax_backward<shader::LOG_SOFTMAX>);
  m.add("native_layer_norm", &layer_norm);
  m.add("native_layer_norm_backward", &layer_norm_backward);
  m.add("_fused_rms_norm", &rms_norm);
  m.add("_fused_rms_norm_backward", &rms_norm_backward);
}

}  // namespace gpuops::ops::norm
