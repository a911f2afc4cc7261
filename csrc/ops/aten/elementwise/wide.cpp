// The complex64 and float64 arithmetic that rotary tables use.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/util/TypeCast.h>

#include <bit>

#include "device/registration.h"
#include "ops/aten/elementwise/op.h"
#include "ops/sliced_dispatch.h"
#include "shaders/elementwise/doubles.comp"

namespace gpuops::ops::elementwise {
namespace {

namespace doubles = shaders::doubles;
using device::decline_if;

// `b` has the sizes of `a`, or is a number on the CPU.
Tensor with_doubles(uint32_t op, const Tensor& a, const Tensor& b = {}) {
  const bool narrows = op == doubles::TO_FLOAT32 || op == doubles::TO_ODD_FLOAT32;
  Tensor result = at::empty(a.sizes(), a.options().dtype(narrows ? at::kFloat : at::kDouble));
  const bool is_number = b.defined() && b.is_cpu();
  const uint64_t number = is_number ? std::bit_cast<uint64_t>(b.item<double>()) : 0;
  runtime::Launch launch(a.device(), runtime::Overlap::WhenDisjoint);
  const auto kernel = doubles::doubles({.THREADS = workgroup_size(launch.device(), 64), .OP = op});
  dispatch_sliced(launch, kernel,
                  {.result = launch.dense(runtime::write(result)),
                   .a = launch.dense(runtime::read(a)),
                   .b = is_number ? 0 : launch.dense(runtime::read(b)),
                   .number = number,
                   .count = static_cast<uint64_t>(a.numel())},
                  ceil_div(a.numel(), kernel.THREADS), int64_t{256} * kernel.THREADS);
  launch.finish();
  return result;
}

// Older versions of torch round a double to float32 first, and then again to 16 bits.
uint32_t narrowing_for(at::ScalarType type) {
  const bool rounds_once = c10::convert<c10::BFloat16>(0x1.0100000001p0) > 1;
  return rounds_once && type != at::kFloat ? doubles::TO_ODD_FLOAT32 : doubles::TO_FLOAT32;
}

template <uint32_t Op>
Tensor function_of_doubles(const Tensor& x) {
  decline_if(x.dtype() != at::kDouble);
  return with_doubles(Op, x);
}

Tensor of_two_doubles(uint32_t op, const Tensor& a, const Tensor& b) {
  decline_if(a.is_cpu() || at::result_type(a, b) != at::kDouble);
  const auto sizes = at::infer_size_dimvector(a.sizes(), b.sizes());
  return with_doubles(op, a.to(at::kDouble).expand(sizes),
                      b.is_cpu() ? b : b.to(at::kDouble).expand(sizes));
}

Tensor power_of_number(const at::Scalar& base, const Tensor& x) {
  decline_if(x.dtype() != at::kDouble || base.isComplex() || !std::isfinite(base.toDouble()) ||
             base.toDouble() < 2);
  return with_doubles(doubles::POWER, x, at::scalar_tensor(base, at::kDouble));
}

Tensor whole_doubles(const at::Scalar& start, const at::Scalar& end, const at::Scalar& step,
                     const Tensor& out) {
  decline_if(out.dtype() != at::kDouble || !start.isIntegral(false) || !end.isIntegral(false) ||
             !step.isIntegral(false));
  const Tensor integers = at::arange(start, end, step, out.options().dtype(at::kLong));
  if (out.numel() != integers.numel()) at::native::resize_output(out, integers.sizes());
  return out.copy_(integers.view_as(out));
}

Tensor from_parts(const Tensor& real, const Tensor& imaginary) {
  return at::view_as_complex(at::stack({real, imaginary}, -1));
}

// The real part, and then the imaginary one, whatever the tensor's flags say.
Tensor parts_in_memory(const Tensor& tensor) {
  const Tensor plain = tensor.alias();
  plain._set_conj(false);
  plain._set_neg(false);
  return at::view_as_real(plain);
}

Tensor wide_product(const Tensor& a, const Tensor& b) {
  if (a.is_cpu()) return wide_product(b, a);
  const at::ScalarType type = at::result_type(a, b);
  if (type == at::kDouble) return of_two_doubles(doubles::MULTIPLY, a, b);
  decline_if(type != at::kComplexFloat || (b.is_cpu() && (b.is_complex() || !a.is_complex())));
  if (!a.is_complex()) return wide_product(b, a);
  const auto x = at::view_as_real(a.to(type)).unbind(-1);
  if (!b.is_complex()) return from_parts(x[0] * b.to(at::kFloat), x[1] * b.to(at::kFloat));
  const auto y = at::view_as_real(b.to(type)).unbind(-1);
  return from_parts((x[0] * y[0]).addcmul_(x[1], y[1], -1), (x[0] * y[1]).addcmul_(x[1], y[0]));
}

Tensor polar(const Tensor& length, const Tensor& angle) {
  decline_if(length.dtype() != at::kFloat || angle.dtype() != at::kFloat);
  return from_parts(length * angle.cos(), length * angle.sin());
}

}  // namespace

bool copy_wide(const Tensor& to, const Tensor& from) {
  if (to.is_neg() || from.is_neg()) return false;
  if (to.dtype() == at::kComplexFloat && from.dtype() == at::kComplexFloat) {
    const Tensor parts = parts_in_memory(to).copy_(parts_in_memory(from));
    if (to.is_conj() != from.is_conj()) parts.select(-1, 1).neg_();
  } else if (to.dtype() == at::kDouble && device::has_kernels(from.scalar_type())) {
    elementwise::copy(to, from.is_floating_point()
                              ? with_doubles(doubles::FROM_FLOAT32, from.to(at::kFloat))
                              : with_doubles(doubles::FROM_INT64, from.to(at::kLong)));
  } else if (from.dtype() == at::kDouble && is_float_type(to.scalar_type())) {
    elementwise::copy(to, with_doubles(narrowing_for(to.scalar_type()), from));
  } else {
    return false;
  }
  return true;
}

DEVICE_KERNELS(m) {
  m.add_for_other_dtypes("mul.Tensor", &wide_product);
  m.add_for_other_dtypes(
      "div.Tensor",
      +[](const Tensor& a, const Tensor& b) { return of_two_doubles(doubles::DIVIDE, a, b); });
  m.add_for_other_dtypes("reciprocal", &function_of_doubles<doubles::RECIPROCAL>);
  m.add_for_other_dtypes("pow.Scalar", &power_of_number);
  m.add_for_other_dtypes("arange.start_out", &whole_doubles);
  m.add_for_other_dtypes("sin", &function_of_doubles<doubles::SINE>);
  m.add_for_other_dtypes("cos", &function_of_doubles<doubles::COSINE>);
  m.add("polar", &polar);
}

}  // namespace gpuops::ops::elementwise
