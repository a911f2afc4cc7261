// Schemas, checks and the straight-through gradient of int8_linear.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "bridge/resident.h"
#include "ops/autograd.h"
#include "ops/checks.h"
#include "ops/int8/packed.h"
#include "ops/matmul/op.h"
#include "ops/memory/op.h"
#include "ops/registration.h"

namespace gpuops::ops::int8 {
namespace {

constexpr const char* kOp = "int8_linear";
// Each product of two codes is at most 2^14.
constexpr int64_t kMaxColumns = INT32_MAX >> 14;

void check_operand(const Checker& check, const char* name, const Packed& packed,
                   const c10::SymInt& columns) {
  check_packed(check, packed, columns);
  TORCH_CHECK(packed.data.sym_size(2) == kPackRows && packed.data.sym_size(3) == kPackColumns, kOp,
              ": expected ", name, " to be packed with the default tile, ", kPackRows, " x ",
              kPackColumns, ", got ", packed.data.sym_size(2), " x ", packed.data.sym_size(3));
  TORCH_SYM_CHECK(columns.sym_le(kMaxColumns), kOp, ": expected at most ", kMaxColumns,
                  " columns, beyond which the int32 sums could overflow, got ", columns);
}

void check_weight(const Checker& check, const Packed& weight, const c10::SymInt& columns,
                  const c10::SymInt& x_columns, const OptionalTensor& bias) {
  check_operand(check, "weight", weight, columns);
  TORCH_SYM_CHECK(x_columns.sym_eq(columns), kOp, ": expected x to have the weight's ", columns,
                  " columns, got ", x_columns);
  if (!bias) return;
  check.floating("bias", *bias);
  check.shape("bias", *bias, weight.scale.sym_sizes());
}

c10::SymDimVector with_last_size(const Tensor& like, c10::SymInt last) {
  c10::SymDimVector sizes(like.sym_sizes());
  sizes.back() = std::move(last);
  return sizes;
}

template <bool kMeta>
Tensor multiply(const Checker& check, const Linear& linear, const Tensor& like,
                c10::SymIntArrayRef sizes, at::ScalarType dtype) {
  if (kMeta) return at::empty_symint(sizes, like.options().dtype(dtype));
  check.dimension("output features", linear.weight.scale.size(0));
  Tensor result = bridge::empty_beside(like, C10_AS_INTARRAYREF_SLOW(sizes), dtype);
  if (result.numel() > 0) launch_linear(linear, result.view({-1, result.size(-1)}));
  return result;
}

template <bool kMeta>
Tensor of_floats(const Tensor& x, const Tensor& data, const Tensor& partial_sums,
                 const Tensor& scale, const Tensor& offset, c10::SymInt columns,
                 const OptionalTensor& bias) {
  const Checker check(kOp, "x", x);
  check.floating("x", x);
  TORCH_CHECK(x.dim() >= 1, kOp, ": expected x to have shape [..., K], got a scalar");
  const Packed weight{data, partial_sums, scale, offset};
  check_weight(check, weight, columns, x.sym_size(-1), bias);
  return multiply<kMeta>(check, {x, {}, weight, kMeta ? 0 : x.size(-1), or_undefined(bias)}, x,
                         with_last_size(x, scale.sym_size(0)), x.scalar_type());
}

template <bool kMeta>
Tensor of_packed(const Tensor& x_data, const Tensor& x_partial_sums, const Tensor& x_scale,
                 const Tensor& x_offset, c10::SymInt x_columns, const Tensor& data,
                 const Tensor& partial_sums, const Tensor& scale, const Tensor& offset,
                 c10::SymInt columns, const OptionalTensor& bias) {
  const Checker check(kOp, "x", x_data);
  const Packed x{x_data, x_partial_sums, x_scale, x_offset};
  const Packed weight{data, partial_sums, scale, offset};
  check_operand(check, "x", x, x_columns);
  check_weight(check, weight, columns, x_columns, bias);
  return multiply<kMeta>(check,
                         {{}, x, weight, kMeta ? 0 : columns.expect_int(), or_undefined(bias)},
                         x_data, {x_scale.sym_size(0), scale.sym_size(0)}, at::kFloat);
}

// upstream @ the dequantized weight.
template <bool kMeta>
Tensor input_gradient(const Tensor& upstream, const Tensor& data, const Tensor& scale,
                      const Tensor& offset, c10::SymInt columns) {
  Tensor gradient = at::empty_symint(with_last_size(upstream, columns), upstream.options());
  if (kMeta || gradient.numel() == 0) return gradient;
  if (upstream.numel() == 0) return gradient.zero_();
  const Checker check("int8_linear backward", "data", data);
  check.tensor("scale", scale);
  check.tensor("offset", offset);
  const int64_t width = gradient.size(-1);
  const Tensor rows =
      (upstream.is_contiguous() ? upstream : readable(upstream)).reshape({-1, scale.size(0)});
  const auto pieces = matmul::pieces(upstream.device(), scale.size(0), width);
  matmul::ProductSum sum(gradient.view({-1, width}), std::ssize(pieces));
  for (const auto [first, count] : pieces) {
    const Tensor weight = bridge::empty_for_kernels({count, width}, upstream.options());
    launch_dequantize(data.narrow(0, first / kPackRows, ceil_div(count, kPackRows)),
                      scale.narrow(0, first, count), offset.narrow(0, first, count), weight);
    sum.add(rows.narrow(1, first, count), weight);
  }
  return gradient;
}

// Ties a result to x and the bias. The packed operands get no gradient.
struct Int8Linear : torch::autograd::Function<Int8Linear> {
  static Tensor forward(AutogradContext* context, const OptionalTensor& x,
                        const OptionalTensor& bias, const Packed& weight,
                        const std::function<Tensor()>& compute) {
    const bool to_x = x && x->requires_grad();
    if (to_x) {
      context->save_for_backward({weight.data, weight.scale, weight.offset});
      context->saved_data["columns"] = x->sym_size(-1);
    }
    context->saved_data["to_x"] = to_x;
    context->saved_data["to_bias"] = bias && bias->requires_grad();
    return compute();
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const auto op =
        find_op<decltype(input_gradient<false>)>("gpuops::_int8_linear_backward");
    const Tensor& upstream = grads[0];
    variable_list gradients(4);
    if (context->saved_data["to_x"].toBool()) {
      const variable_list weight = context->get_saved_variables();
      gradients[0] =
          without_second_derivative(op.call(upstream.detach(), weight[0], weight[1], weight[2],
                                            context->saved_data["columns"].toSymInt()),
                                    upstream);
    }
    if (context->saved_data["to_bias"].toBool()) {
      // Autograd sums it to the bias's shape.
      gradients[1] = (is_traced(upstream) ? upstream : readable(upstream)).to(at::kFloat);
    }
    return gradients;
  }
};

template <class Compute>
Tensor differentiable(const OptionalTensor& x, const OptionalTensor& bias, const Packed& weight,
                      const Compute& compute) {
  const auto below_autograd = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return compute();
  };
  const bool to_x = x && needs_grad(kOp, *x);
  const bool to_bias = bias && needs_grad(kOp, *bias);
  return to_x || to_bias
             ? Int8Linear::apply(x, bias, weight, std::function<Tensor()>(below_autograd))
             : below_autograd();
}

void refuse_trained_scales(const Tensor& scale, const Tensor& offset) {
  TORCH_CHECK(!needs_grad(kOp, scale) && !needs_grad(kOp, offset), kOp,
              ": packed operands get no gradient, but a scale or offset requires grad; detach it");
}

Tensor of_floats_autograd(const Tensor& x, const Tensor& data, const Tensor& partial_sums,
                          const Tensor& scale, const Tensor& offset, c10::SymInt columns,
                          const OptionalTensor& bias) {
  static const auto op = find_op<decltype(of_floats<false>)>("gpuops::int8_linear");
  refuse_trained_scales(scale, offset);
  return differentiable(x, bias, {data, partial_sums, scale, offset}, [&] {
    return op.call(x, data, partial_sums, scale, offset, columns, bias);
  });
}

Tensor of_packed_autograd(const Tensor& x_data, const Tensor& x_partial_sums, const Tensor& x_scale,
                          const Tensor& x_offset, c10::SymInt x_columns, const Tensor& data,
                          const Tensor& partial_sums, const Tensor& scale, const Tensor& offset,
                          c10::SymInt columns, const OptionalTensor& bias) {
  static const auto op = find_op<decltype(of_packed<false>)>("gpuops::int8_linear", "packed");
  refuse_trained_scales(x_scale, x_offset);
  refuse_trained_scales(scale, offset);
  return differentiable({}, bias, {}, [&] {
    return op.call(x_data, x_partial_sums, x_scale, x_offset, x_columns, data, partial_sums, scale,
                   offset, columns, bias);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  const std::string rest =
      "Tensor data, Tensor partial_sums, Tensor scale, Tensor offset, SymInt columns, Tensor? "
      "bias=None) -> Tensor";
  m.def(schema("int8_linear(Tensor x, ", rest));
  m.def(
      schema("int8_linear.packed(Tensor x_data, Tensor x_partial_sums, Tensor x_scale, Tensor "
             "x_offset, SymInt x_columns, ",
             rest));
  m.def(
      "_int8_linear_backward(Tensor upstream, Tensor data, Tensor scale, Tensor offset, SymInt "
      "columns) -> Tensor");
  implement<&of_floats<false>, &of_floats<true>>(m, kOp, torch::CppFunction(&of_floats_autograd));
  implement<&of_packed<false>, &of_packed<true>>(m, "int8_linear.packed",
                                                 torch::CppFunction(&of_packed_autograd));
  implement<&input_gradient<false>, &input_gradient<true>>(m, "_int8_linear_backward");
}

}  // namespace gpuops::ops::int8
