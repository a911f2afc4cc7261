// The checks, the gradient and the private ops that all packed formats share.
#include <ATen/autocast_mode.h>

#include "ops/autograd.h"
#include "ops/memory/op.h"
#include "ops/product/packed.h"
#include "ops/registration.h"
#include "ops/rows.h"

namespace gpuops::ops::product {
namespace {

constexpr const char* kOp = "_packed_linear";

std::map<std::string_view, const Format*>& formats() {
  static std::map<std::string_view, const Format*> all;
  return all;
}

Tensor result_for(const Checker& check, const Packed& weight, const Tensor& like,
                  c10::SymIntArrayRef sizes, at::ScalarType dtype, bool meta) {
  if (meta) return result_beside<true>(like, sizes, dtype);
  check.dimension("rows", weight.rows());
  check.dimension("columns", weight.columns.expect_int());
  return result_beside<false>(like, sizes, dtype);
}

template <bool kMeta>
Tensor gradient_of_x(const Tensor& upstream, at::TensorList fields, std::string_view format,
                     c10::SymInt columns) {
  const Checker check("_packed_linear_backward", "upstream", upstream);
  check.floating("upstream", upstream);
  const Packed weight = Format::named(format).describe(check, fields, columns);
  TORCH_CHECK(upstream.dim() >= 1, check.op(), ": expected upstream to have a dimension");
  check.shape("upstream", upstream, with_last_size(upstream, weight.terms[0].sym_size(0)));
  // In ordinary memory, since torch's own functions come next.
  Tensor gradient = at::empty_symint(with_last_size(upstream, columns), upstream.options());
  if (!kMeta) multiply_packed(gradient, upstream, weight, false);
  return gradient;
}

struct FrozenLinear : torch::autograd::Function<FrozenLinear> {
  // Not a bare list, whose tensors autograd would take for inputs.
  struct Call {
    const char* format;
    at::TensorList fields;
    c10::function_ref<Tensor()> compute;
  };

  static Tensor forward(AutogradContext* context, const OptionalTensor& x,
                        const OptionalTensor& bias, const Call& call) {
    const bool to_x = x && x->requires_grad();
    if (to_x) {
      context->save_for_backward(call.fields.vec());
      context->saved_data["format"] = call.format;
      context->saved_data["columns"] = x->sym_size(-1);
    }
    context->saved_data["to_x"] = to_x;
    context->saved_data["to_bias"] = bias && bias->requires_grad();
    return call.compute();
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const auto op =
        find_op<decltype(gradient_of_x<false>)>("gpuops::_packed_linear_backward");
    const Tensor& upstream = grads[0];
    auto& data = context->saved_data;
    variable_list gradients(3);
    if (data["to_x"].toBool()) {
      gradients[0] = without_second_derivative(
          op.call(upstream.detach(), context->get_saved_variables(), data["format"].toStringView(),
                  data["columns"].toSymInt()),
          upstream);
    }
    // Autograd sums it to the bias's shape.
    if (data["to_bias"].toBool())
      gradients[1] = (is_traced(upstream) ? upstream : readable(upstream)).to(at::kFloat);
    return gradients;
  }
};

template <bool kMeta>
Tensor linear_op(const Tensor& x, at::TensorList fields, std::string_view format,
                 c10::SymInt columns, const OptionalTensor& bias, bool may_quantize_x) {
  return linear(kOp, Format::named(format), x, fields, columns, bias, kMeta, may_quantize_x);
}

Tensor linear_autograd(const Tensor& x, at::TensorList fields, std::string_view format,
                       c10::SymInt columns, const OptionalTensor& bias, bool may_quantize_x) {
  static const auto op = find_op<decltype(linear_op<false>)>("gpuops::_packed_linear");
  return frozen_linear(kOp, Format::named(format), x, fields, bias,
                       [&] { return op.call(x, fields, format, columns, bias, may_quantize_x); });
}

template <bool kMeta>
Tensor dequantize_op(at::TensorList fields, std::string_view format, c10::SymInt columns,
                     std::optional<at::ScalarType> dtype) {
  const Checker check("_dequantize", "data", fields.at(0));
  return dequantize(check, Format::named(format).describe(check, fields, columns), dtype, kMeta);
}

void autocast_boxed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  c10::IValue& x = (*stack)[stack->size() - op.schema().arguments().size()];
  // The cast would read a freed storage.
  const Checker check(op.schema().name().c_str() + std::strlen("gpuops::"), "x", x.toTensor());
  const c10::DeviceType device = x.toTensor().device().type();
  x = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), x.toTensor(), device);
  op.callBoxed(stack);
}

}  // namespace

Format::Format(const char* name, const char* terms, Describe describe)
    : name(name), terms(terms), describe(describe) {
  formats()[name] = this;
}

const Format& Format::named(std::string_view name) {
  const auto found = formats().find(name);
  TORCH_CHECK(found != formats().end(), "gpuops: there is no weight format named ", name);
  return *found->second;
}

c10::SymDimVector with_last_size(const Tensor& like, c10::SymInt last) {
  c10::SymDimVector sizes(like.sym_sizes());
  sizes.back() = std::move(last);
  return sizes;
}

void check_linear(const Checker& check, const Packed& weight, const c10::SymInt& x_columns,
                  const OptionalTensor& bias) {
  TORCH_SYM_CHECK(x_columns.sym_eq(weight.columns), check.op(),
                  ": expected x to have the weight's ", weight.columns, " columns, got ",
                  x_columns);
  if (!bias) return;
  check.floating("bias", *bias);
  check.shape("bias", *bias, {weight.terms[0].sym_size(0)});
}

Tensor dequantize(const Checker& check, const Packed& weight, std::optional<at::ScalarType> dtype,
                  bool meta) {
  const at::ScalarType type = dtype.value_or(at::kFloat);
  TORCH_CHECK(is_float_type(type), check.op(),
              ": expected dtype to be float32, float16 or bfloat16, got ", dtype_name(type));
  Tensor result = result_for(check, weight, weight.codes,
                             {weight.terms[0].sym_size(0), weight.columns}, type, meta);
  if (!meta) launch_dequantize(weight, result);
  return result;
}

Tensor linear(const char* op, const Format& format, const Tensor& x, at::TensorList fields,
              const c10::SymInt& columns, const OptionalTensor& bias, bool meta,
              bool may_quantize_x) {
  const Checker check(op, "x", x);
  check.floating("x", x);
  TORCH_CHECK(x.dim() >= 1, op, ": expected x to have shape [..., K], got a scalar");
  const Packed weight = format.describe(check, fields, columns);
  check_linear(check, weight, x.sym_size(-1), bias);
  Tensor result = result_for(check, weight, x, with_last_size(x, weight.terms[0].sym_size(0)),
                             x.scalar_type(), meta);
  if (!meta) multiply_packed(result, x, weight, true, or_undefined(bias), may_quantize_x);
  return result;
}

Tensor frozen_linear(const char* op, const Format& format, const OptionalTensor& x,
                     at::TensorList fields, const OptionalTensor& bias,
                     c10::function_ref<Tensor()> compute) {
  for (const Tensor& field : fields) {
    TORCH_CHECK(!needs_grad(op, field), op, ": packed operands get no gradient, but a ",
                format.terms, " requires grad; detach it");
  }
  const auto below_autograd = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return compute();
  };
  const bool to_x = x && needs_grad(op, *x);
  const bool to_bias = bias && needs_grad(op, *bias);
  if (!to_x && !to_bias) return below_autograd();
  return FrozenLinear::apply(x, bias, FrozenLinear::Call{format.name, fields, below_autograd});
}

void follow_autocast(torch::Library& library, const char* name) {
  for (const c10::DispatchKey key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA,
                                     c10::DispatchKey::AutocastPrivateUse1}) {
    library.impl(name, key, torch::CppFunction::makeFromBoxedFunction<&autocast_boxed>());
  }
}

// A format needs no ops of its own.
TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  const std::string weight = "Tensor[] weight, str format, SymInt columns";
  m.def(schema("_dequantize(", weight, ", ScalarType? dtype=None) -> Tensor"));
  m.def(schema("_packed_linear(Tensor x, ", weight,
               ", Tensor? bias=None, bool may_quantize_x=False) -> Tensor"));
  m.def(schema("_packed_linear_backward(Tensor upstream, ", weight, ") -> Tensor"));
  implement<&dequantize_op<false>, &dequantize_op<true>>(m, "_dequantize");
  implement<&linear_op<false>, &linear_op<true>>(m, kOp, torch::CppFunction(&linear_autograd));
  implement<&gradient_of_x<false>, &gradient_of_x<true>>(m, "_packed_linear_backward");
  follow_autocast(m, kOp);
}

}  // namespace gpuops::ops::product
