// Schemas, checks and the straight-through gradient of int8_linear.
#include "ops/int8/packed.h"
#include "ops/registration.h"

namespace gpuops::ops::int8 {
namespace {

constexpr const char* kOp = "int8_linear";
// Each product of two codes is at most 2^14.
constexpr int64_t kMaxColumns = INT32_MAX >> 14;

product::Packed check_operand(const Checker& check, const char* name, const Packed& packed,
                              const c10::SymInt& columns) {
  product::Packed checked =
      kFormat.describe(check, {packed.data, packed.sums, packed.scale, packed.offset}, columns);
  TORCH_CHECK(packed.data.sym_size(2) == kPackRows && packed.data.sym_size(3) == kPackColumns, kOp,
              ": expected ", name, " to be packed with the default tile, ", kPackRows, " x ",
              kPackColumns, ", got ", packed.data.sym_size(2), " x ", packed.data.sym_size(3),
              "; pack it without coop_m and coop_k");
  TORCH_SYM_CHECK(columns.sym_le(kMaxColumns), kOp, ": expected at most ", kMaxColumns,
                  " columns, beyond which the int32 sums could overflow, got ", columns);
  return checked;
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
  product::check_linear(check, check_operand(check, "weight", weight, columns), x.sym_size(-1),
                        bias);
  return multiply<kMeta>(check, {x, {}, weight, kMeta ? 0 : x.size(-1), or_undefined(bias)}, x,
                         product::with_last_size(x, scale.sym_size(0)), x.scalar_type());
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
  product::check_linear(check, check_operand(check, "weight", weight, columns), x_columns, bias);
  return multiply<kMeta>(check,
                         {{}, x, weight, kMeta ? 0 : columns.expect_int(), or_undefined(bias)},
                         x_data, {x_scale.sym_size(0), scale.sym_size(0)}, at::kFloat);
}

Tensor of_floats_autograd(const Tensor& x, const Tensor& data, const Tensor& partial_sums,
                          const Tensor& scale, const Tensor& offset, c10::SymInt columns,
                          const OptionalTensor& bias) {
  static const auto op = find_op<decltype(of_floats<false>)>("gpuops::int8_linear");
  return product::frozen_linear(kOp, kFormat, x, {data, partial_sums, scale, offset}, bias, [&] {
    return op.call(x, data, partial_sums, scale, offset, columns, bias);
  });
}

Tensor of_packed_autograd(const Tensor& x_data, const Tensor& x_partial_sums, const Tensor& x_scale,
                          const Tensor& x_offset, c10::SymInt x_columns, const Tensor& data,
                          const Tensor& partial_sums, const Tensor& scale, const Tensor& offset,
                          c10::SymInt columns, const OptionalTensor& bias) {
  static const auto op = find_op<decltype(of_packed<false>)>("gpuops::int8_linear", "packed");
  return product::frozen_linear(kOp, kFormat, {}, {x_scale, x_offset, scale, offset}, bias, [&] {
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
  implement<&of_floats<false>, &of_floats<true>>(m, kOp, torch::CppFunction(&of_floats_autograd));
  implement<&of_packed<false>, &of_packed<true>>(m, "int8_linear.packed",
                                                 torch::CppFunction(&of_packed_autograd));
}

}  // namespace gpuops::ops::int8
