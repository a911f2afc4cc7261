// Multiplies rows by the packed weights of their experts, whose rows lie one after another.
#include <ATen/ops/empty.h>

#include "ops/product/kernels.h"
#include "ops/registration.h"

namespace gpuops::ops::product {
namespace {

constexpr const char* kOp = "_packed_experts";

// `ends` holds where each expert's rows end.
// A `linear` product is x @ weight^T, and the other is x @ weight, as for the gradient.
template <bool kMeta>
Tensor packed_experts(const Tensor& x, at::TensorList fields, std::string_view format,
                      c10::SymInt columns, int64_t experts, const Tensor& ends, bool linear,
                      bool may_quantize_x) {
  const Checker check(kOp, "x", x);
  check.floating("x", x);
  const Packed weight = Format::named(format).describe(check, fields, columns);
  const c10::SymInt all_rows = weight.terms[0].sym_size(0);
  TORCH_CHECK(experts > 0 && all_rows > 0 && all_rows % experts == 0 && columns > 0, kOp,
              ": expected a weight of ", experts, " equal matrices, got ", all_rows, " rows");
  const c10::SymInt rows = all_rows / experts;
  TORCH_CHECK(x.dim() == 2, kOp, ": expected x to be a matrix, got ", x.sym_sizes());
  check.shape("x", x, {x.sym_size(0), linear ? columns : rows});
  check.dtype("ends", ends, at::kInt);
  check.shape("ends", ends, {experts});
  Tensor result = at::empty_symint({x.sym_size(0), linear ? rows : columns}, x.options());
  if (kMeta) return result;
  check.dimension("rows", weight.rows());
  Product product{.type = float_type(x),
                  .result = matrices(result, runtime::Access::Write),
                  .a = matrices(x),
                  .b = matrices(Tensor()),
                  .batched = true,
                  .grouping = shader::GROUPED_ROWS,
                  .offsets = runtime::read(ends),
                  .packed = PackedOperand{weight.aligned(), linear, may_quantize_x}};
  product.b.sizes.front() = experts;
  launch_product(x.device(), std::move(product));
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "_packed_experts(Tensor x, Tensor[] weight, str format, SymInt columns, int experts, "
      "Tensor ends, bool linear, bool may_quantize_x=False) -> Tensor");
  implement<&packed_experts<false>, &packed_experts<true>>(m, kOp);
}

}  // namespace gpuops::ops::product
