// torch's `_grouped_mm`, which multiplies each expert's tokens by its weights. The offsets stay on
// the device.
//
// An operand of three dimensions has a matrix for each group. The offsets cut one of two
// dimensions: the rows of `a` or the columns of `b`, or k if both have two. Rows or columns after
// the last offset, which torch leaves unwritten, are 0.
#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

#include "device/registration.h"
#include "ops/product/kernels.h"

namespace gpuops::ops::product {
namespace {

void check_arguments(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  TORCH_CHECK(is_float_type(a.scalar_type()) && b.dtype() == a.dtype(),
              "_grouped_mm: expected operands of one floating dtype, got ", a.scalar_type(),
              " and ", b.scalar_type());
  for (const Tensor* operand : {&a, &b}) {
    TORCH_CHECK(operand->dim() == 2 || operand->dim() == 3,
                "_grouped_mm: operands have to be 2 or 3d, got shape ", operand->sizes());
  }
  TORCH_CHECK(a.size(-1) == b.size(-2), "_grouped_mm: contraction dimensions must match, got ",
              a.sizes(), " and ", b.sizes());
  TORCH_CHECK(offsets.defined() == (a.dim() == 2 || b.dim() == 2),
              "_grouped_mm: offsets are needed if an operand is 2d, and not allowed otherwise");
  TORCH_CHECK(!offsets.defined() || (offsets.dim() == 1 && offsets.scalar_type() == at::kInt),
              "_grouped_mm: offsets have to be 1D and int32");
  const int64_t groups = offsets.defined() ? offsets.size(0) : a.size(0);
  for (const Tensor* operand : {&a, &b}) {
    TORCH_CHECK(operand->dim() == 2 || operand->size(0) == groups, "_grouped_mm: expected ", groups,
                " matrices, got shape ", operand->sizes());
  }
}

// Rows are whole vectors apart, as torch's other devices and its meta kernel have them.
Tensor empty_result(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  c10::DimVector sizes{a.size(-2), b.size(-1)};
  if (a.dim() == b.dim()) sizes.insert(sizes.begin(), (a.dim() == 2 ? offsets : a).size(0));
  c10::DimVector padded = sizes;
  padded.back() = round_up(sizes.back(), 16 / a.element_size());
  return at::empty_strided(sizes, c10::contiguous_strides(padded), a.options());
}

Tensor grouped_mm(const Tensor& a, const Tensor& b, const OptionalTensor& offs,
                  const OptionalTensor& bias, std::optional<at::ScalarType> dtype) {
  const Tensor offsets = or_undefined(offs);
  check_arguments(a, b, offsets);
  TORCH_CHECK(!or_undefined(bias).defined(), "_grouped_mm: a bias is not supported, as in torch");
  TORCH_CHECK(dtype.value_or(a.scalar_type()) == a.scalar_type(),
              "_grouped_mm: the output dtype must match the operands'");
  Tensor result = empty_result(a, b, offsets);
  if (offsets.defined() && offsets.numel() == 0) return result.zero_();

  Product product{.type = float_type(a),
                  .result = matrices(result, runtime::Access::Write),
                  .a = matrices(a),
                  .b = matrices(b),
                  .batched = true,
                  .offsets = runtime::read(offsets)};
  if (offsets.defined()) {
    product.grouping =
        a.dim() == b.dim() ? shaders::product::GROUPED_DEPTH : shaders::product::GROUPED_ROWS;
  }
  if (a.dim() > b.dim()) product.transpose();
  launch_product(a.device(), std::move(product));
  return result;
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("_grouped_mm", &grouped_mm);
}

}  // namespace gpuops::ops::product
