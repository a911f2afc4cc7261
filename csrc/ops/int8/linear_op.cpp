// Schemas, checks and the straight-through gradient of int8_linear.
#include "ops/checks.h"
#include "ops/int8/packed.h"
#include "ops/product/frozen_linear.h"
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
              kPackColumns, ", got ", packed.data.sym_size(2), " x ", packed.data.sym_size(3),
              "; pack it without coop_m and coop_k");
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

template <bool kMeta>
Tensor multiply(const Checker& check, const Linear& linear, const Tensor& like,
                c10::SymIntArrayRef sizes, at::ScalarType dtype) {
  if (kMeta) return at::empty_symint(sizes, like.options().dtype(dtype));
  check.dimension("output features", linear.weight.scale.size(0));
  Tensor result = interop::empty_beside(like, C10_AS_INTARRAYREF_SLOW(sizes), dtype);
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

template <bool kMeta>
Tensor gradient_of_x(const Tensor& upstream, const Tensor& data, const Tensor& scale,
                     const Tensor& offset, c10::SymInt columns) {
  const Checker check("int8_linear backward", "data", data);
  check.tensor("scale", scale);
  check.tensor("offset", offset);
  return gradient_through<kMeta>(upstream, columns, [&](runtime::Chunk rows, const Tensor& floats) {
    const auto [first, count] = rows;
    launch_dequantize(data.narrow(0, first / kPackRows, ceil_div(count, kPackRows)),
                      scale.narrow(0, first, count), offset.narrow(0, first, count), floats);
  });
}

struct Int8Linear : FrozenLinear<Int8Linear> {
  static constexpr const char* kName = kOp;

  static Tensor input_gradient(const Tensor& upstream, const variable_list& weight,
                               const c10::SymInt& columns) {
    static const auto op = find_op<decltype(gradient_of_x<false>)>("gpuops::_int8_linear_backward");
    return op.call(upstream, weight[0], weight[1], weight[2], columns);
  }
};

void refuse_trained_scales(const Tensor& scale, const Tensor& offset) {
  TORCH_CHECK(!needs_grad(kOp, scale) && !needs_grad(kOp, offset), kOp,
              ": packed operands get no gradient, but a scale or offset requires grad; detach it");
}

Tensor of_floats_autograd(const Tensor& x, const Tensor& data, const Tensor& partial_sums,
                          const Tensor& scale, const Tensor& offset, c10::SymInt columns,
                          const OptionalTensor& bias) {
  static const auto op = find_op<decltype(of_floats<false>)>("gpuops::int8_linear");
  refuse_trained_scales(scale, offset);
  return Int8Linear::differentiable(
      x, bias, [&] { return variable_list{data, scale, offset}; },
      [&] { return op.call(x, data, partial_sums, scale, offset, columns, bias); });
}

Tensor of_packed_autograd(const Tensor& x_data, const Tensor& x_partial_sums, const Tensor& x_scale,
                          const Tensor& x_offset, c10::SymInt x_columns, const Tensor& data,
                          const Tensor& partial_sums, const Tensor& scale, const Tensor& offset,
                          c10::SymInt columns, const OptionalTensor& bias) {
  static const auto op = find_op<decltype(of_packed<false>)>("gpuops::int8_linear", "packed");
  refuse_trained_scales(x_scale, x_offset);
  refuse_trained_scales(scale, offset);
  return Int8Linear::differentiable(
      {}, bias, [] { return variable_list(); },
      [&] {
        return op.call(x_data, x_partial_sums, x_scale, x_offset, x_columns, data, partial_sums,
                       scale, offset, columns, bias);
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
  implement<&gradient_of_x<false>, &gradient_of_x<true>>(m, "_int8_linear_backward");
}

}  // namespace gpuops::ops::int8
