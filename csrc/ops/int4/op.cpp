// Schemas, checks, autocast and the gradient of the 4-bit ops.
#include "ops/int4/op.h"

#include <ATen/autocast_mode.h>

#include "ops/checks.h"
#include "ops/int4/plan.h"
#include "ops/product/frozen_linear.h"
#include "ops/registration.h"
#include "ops/rows.h"

namespace gpuops::ops::int4 {
namespace {

constexpr const char* kLinear = "int4_linear";
// A thread quantizes a whole group, and a workgroup multiplies whole rows.
constexpr int64_t kLargestGroup = 1024;
constexpr int64_t kMaxColumns = int64_t{1} << 20;

c10::SymInt groups_for(const char* op, const c10::SymInt& columns, int64_t group_size) {
  TORCH_CHECK(group_size >= 16 && group_size <= kLargestGroup && group_size % 16 == 0, op,
              ": expected group_size to be a multiple of 16 from 16 to ", kLargestGroup, ", got ",
              group_size);
  TORCH_SYM_CHECK(columns.sym_ge(0), op, ": expected columns of 0 or more, got ", columns);
  return (columns + (group_size - 1)) / group_size;
}

void check_packed(const Checker& check, const Tensor& data, const Tensor& scale,
                  const c10::SymInt& columns) {
  check.dtype("data", data, at::kChar);
  check.dtype("scale", scale, at::kBFloat16);
  TORCH_CHECK(data.dim() == 3, check.op(),
              ": expected data to have shape [rows, groups, group_size / 2], got ",
              data.sym_sizes());
  const int64_t group_bytes = data.sym_size(2).guard_int(__FILE__, __LINE__);
  const c10::SymInt groups = groups_for(check.op(), columns, 2 * group_bytes);
  check.shape("data", data, {data.sym_size(0), groups, group_bytes});
  check.shape("scale", scale, {data.sym_size(0), groups});
}

void check_size(const Checker& check, int64_t rows, int64_t columns) {
  // A row of float32 results has a stride of 32 bits.
  check.dimension("bytes in a float32 column", 4 * rows);
  check.dimension("columns", columns);
}

template <bool kMeta>
std::tuple<Tensor, Tensor> quantize(const Tensor& weight, int64_t group_size) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Checker check("quantize_pack_int4", "weight", weight);
  check.floating("weight", weight);
  TORCH_CHECK(weight.dim() == 2, check.op(), ": expected weight to have shape [N, K], got ",
              weight.sym_sizes());
  const c10::SymInt rows = weight.sym_size(0);
  const c10::SymInt groups = groups_for(check.op(), weight.sym_size(1), group_size);
  if (!kMeta) check_size(check, weight.size(0), weight.size(1));
  const Tensor data = result_beside<kMeta>(weight, {rows, groups, group_size / 2}, at::kChar);
  const Tensor scale = result_beside<kMeta>(weight, {rows, groups}, at::kBFloat16);
  if (!kMeta) launch_quantize(weight, {data, scale, weight.size(1)});
  return {data, scale};
}

template <bool kMeta>
Tensor dequantize(const Tensor& data, const Tensor& scale, c10::SymInt columns,
                  std::optional<at::ScalarType> dtype) {
  const Checker check("dequantize_int4", "data", data);
  check_packed(check, data, scale, columns);
  const at::ScalarType type = dtype.value_or(at::kFloat);
  TORCH_CHECK(is_float_type(type), check.op(),
              ": expected dtype to be float32, float16 or bfloat16, got ", dtype_name(type));
  if (!kMeta) check_size(check, data.size(0), columns.expect_int());
  Tensor result = result_beside<kMeta>(data, {data.sym_size(0), columns}, type);
  if (!kMeta) launch_dequantize({data, scale, columns.expect_int()}, result);
  return result;
}

// Each piece of the floating weight is freed after its product.
void multiply_by_pieces(const Tensor& x, const Packed& weight, Tensor bias, const Tensor& result) {
  const Tensor rows = as_matrix(x);
  const Tensor results = result.view({-1, result.size(-1)});
  if (bias.defined()) bias = (x.is_cuda() ? bias.to(x.scalar_type()) : readable(bias)).unsqueeze(0);
  const auto fill = [&](runtime::Chunk piece, const Tensor& floats) {
    launch_dequantize(weight.part(piece), floats);
  };
  for (const auto [first, count] : row_pieces(rows, results)) {
    const Tensor input = product::ready(rows.narrow(0, first, count));
    for (const runtime::Chunk piece : weight_pieces(x, results.size(1), weight.columns)) {
      product::multiply(results.narrow(0, first, count).narrow(1, piece.first, piece.count), input,
                        dequantized(fill, piece, weight.columns, x).t(),
                        bias.defined() ? bias.narrow(1, piece.first, piece.count) : bias);
    }
  }
}

template <bool kMeta>
Tensor linear(const Tensor& x, const Tensor& data, const Tensor& scale, c10::SymInt columns,
              const OptionalTensor& bias) {
  const Checker check(kLinear, "x", x);
  check.floating("x", x);
  TORCH_CHECK(x.dim() >= 1, kLinear, ": expected x to have shape [..., K], got a scalar");
  check_packed(check, data, scale, columns);
  TORCH_SYM_CHECK(x.sym_size(-1).sym_eq(columns), kLinear, ": expected x to have the weight's ",
                  columns, " columns, got ", x.sym_size(-1));
  if (bias) {
    check.floating("bias", *bias);
    check.shape("bias", *bias, {data.sym_size(0)});
  }
  if (!kMeta) check_size(check, data.size(0), x.size(-1));
  Tensor result = result_beside<kMeta>(x, with_last_size(x, data.sym_size(0)), x.scalar_type());
  if (kMeta || result.numel() == 0) return result;
  const Packed weight{data, scale, x.size(-1)};
  const bool fits_kernel = weight.columns > 0 && weight.columns <= kMaxColumns;
  if (fits_kernel && has_few_rows(result.numel() / data.size(0))) {
    launch_few_rows(x, weight, or_undefined(bias), result);
  } else {
    multiply_by_pieces(x, weight, or_undefined(bias), result);
  }
  return result;
}

template <bool kMeta>
Tensor gradient_of_x(const Tensor& upstream, const Tensor& data, const Tensor& scale,
                     c10::SymInt columns) {
  const Checker check("int4_linear backward", "upstream", upstream);
  check.floating("upstream", upstream);
  check_packed(check, data, scale, columns);
  TORCH_CHECK(upstream.dim() >= 1, check.op(), ": expected upstream to have a dimension");
  check.shape("upstream", upstream, with_last_size(upstream, data.sym_size(0)));
  return gradient_through<kMeta>(upstream, columns, [&](runtime::Chunk rows, const Tensor& floats) {
    launch_dequantize(Packed{data, scale, floats.size(1)}.part(rows), floats);
  });
}

struct Int4Linear : FrozenLinear<Int4Linear> {
  static constexpr const char* kName = kLinear;

  static Tensor input_gradient(const Tensor& upstream, const variable_list& weight,
                               const c10::SymInt& columns) {
    static const auto op = find_op<decltype(gradient_of_x<false>)>("gpuops::_int4_linear_backward");
    return op.call(upstream, weight[0], weight[1], columns);
  }
};

Tensor call_linear(const Tensor& x, const Tensor& data, const Tensor& scale,
                   const c10::SymInt& columns, const OptionalTensor& bias) {
  static const auto op = find_op<decltype(linear<false>)>("gpuops::int4_linear");
  return op.call(x, data, scale, columns, bias);
}

Tensor linear_autograd(const Tensor& x, const Tensor& data, const Tensor& scale,
                       c10::SymInt columns, const OptionalTensor& bias) {
  TORCH_CHECK(!needs_grad(kLinear, scale), kLinear,
              ": the packed weight gets no gradient, but its scale requires grad; detach it");
  return Int4Linear::differentiable(
      x, bias, [&] { return variable_list{data, scale}; },
      [&] { return call_linear(x, data, scale, columns, bias); });
}

// As for F.linear. The bias is added in float32 whatever its type.
Tensor linear_autocast(const Tensor& x, const Tensor& data, const Tensor& scale,
                       c10::SymInt columns, const OptionalTensor& bias) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Checker check(kLinear, "x", x);  // the cast would read a freed storage
  const c10::DeviceType device = x.device().type();
  return call_linear(at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), x, device),
                     data, scale, columns, bias);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  const std::string packed = "Tensor data, Tensor scale, SymInt columns";
  m.def("quantize_pack_int4(Tensor weight, *, int group_size=32) -> (Tensor data, Tensor scale)");
  m.def(schema("dequantize_int4(", packed, ", ScalarType? dtype=None) -> Tensor"));
  m.def(schema("int4_linear(Tensor x, ", packed, ", Tensor? bias=None) -> Tensor"));
  m.def(schema("_int4_linear_backward(Tensor upstream, ", packed, ") -> Tensor"));
  // Like a cast to an integer type, it takes any input and its results carry no gradient.
  implement<&quantize<false>, &quantize<true>>(m, "quantize_pack_int4",
                                               torch::CppFunction::makeFallthrough());
  implement<&dequantize<false>, &dequantize<true>>(m, "dequantize_int4");
  implement<&linear<false>, &linear<true>>(m, kLinear, torch::CppFunction(&linear_autograd));
  implement<&gradient_of_x<false>, &gradient_of_x<true>>(m, "_int4_linear_backward");
  for (const c10::DispatchKey key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA,
                                     c10::DispatchKey::AutocastPrivateUse1}) {
    m.impl(kLinear, key, &linear_autocast);
  }
}

}  // namespace gpuops::ops::int4
