// Multiplies each row by a matrix of its own choice, as a decoded token does its experts. It reads
// that matrix where it lies, once for each row.
#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/product/kernels.h"
#include "ops/registration.h"

namespace gpuops::ops::product {
namespace {

constexpr const char* kOp = "_indexed_matmul";

template <bool kMeta>
Tensor indexed_matmul(const Tensor& a, const Tensor& b, const Tensor& index) {
  const Checker check(kOp, "a", a);
  check.floating("a", a);
  check.dtype("b", b, a.scalar_type());
  check.dtype("index", index, at::kLong);
  TORCH_CHECK(a.dim() == 2 && b.dim() == 3 && b.sym_size(0) > 0 && a.sym_size(1) == b.sym_size(1),
              kOp, ": expected shapes [rows, k] and [matrices, k, n], got ", a.sym_sizes(), " and ",
              b.sym_sizes());
  check.shape("index", index, {a.sym_size(0)});
  Tensor result = at::empty_symint({a.sym_size(0), b.sym_size(2)}, a.options());
  if (kMeta) return result;
  launch_product(a.device(), {.type = float_type(a),
                              .result = matrices(result.unsqueeze(1), runtime::Access::Write),
                              .a = matrices(a.unsqueeze(1)),
                              .b = matrices(b),
                              .batched = true,
                              .grouping = shaders::product::INDEXED,
                              .offsets = runtime::read(index)});
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def("_indexed_matmul(Tensor a, Tensor b, Tensor index) -> Tensor");
  implement<&indexed_matmul<false>, &indexed_matmul<true>>(m, kOp);
}

}  // namespace gpuops::ops::product
