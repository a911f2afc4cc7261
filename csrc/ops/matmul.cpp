// Brings matrices into the form that the product's kernels take.
#include "ops/matmul.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "bridge/resident.h"
#include "ops/checks.h"
#include "ops/registration.h"
#include "ops/resident.h"

namespace gpuops::ops::matmul {
namespace {

constexpr int64_t kVectorElements = 8;

bool is_transposed(const Tensor& matrix) {
  return matrix.stride(1) != 1 && matrix.stride(0) == 1;
}

// Kernels write whole vectors, which must not reach into the next row or past the end.
bool is_ready_result(const Tensor& matrix) {
  const int64_t end = matrix.storage_offset() + matrix.size(0) * matrix.stride(0);
  return !is_transposed(matrix) && is_ready(matrix) &&
         std::cmp_less_equal(end * matrix.element_size(), matrix.storage().nbytes());
}

void product_by_torch(Tensor result, const Tensor& a, const Tensor& b, const Tensor& addend) {
  const bool widening = result.scalar_type() != a.scalar_type();
  if (!addend.defined()) {
    widening ? at::mm_out(result, a, b, at::kFloat) : at::mm_out(result, a, b);
  } else if (addend.scalar_type() != result.scalar_type()) {
    product_by_torch(addend, a, b, addend);
    result.copy_(addend);
  } else {
    widening ? at::addmm_out(result, addend, a, b, at::kFloat)
             : at::addmm_out(result, addend, a, b);
  }
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  const Checker check("_matmul", "a", a);
  check.floating("a", a);
  check.dtype("b", b, a.scalar_type());
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0),
              "_matmul: expected shapes [m, k] and [k, n], got ", a.sizes(), " and ", b.sizes());
  Tensor result = bridge::empty_beside(a, {a.size(0), b.size(1)}, a.scalar_type());
  product(result, a, b);
  return result;
}

}  // namespace

Tensor workspace(int64_t rows, int64_t columns, const at::TensorOptions& options) {
  // Whole cache lines also keep torch's CUDA product on its fast kernels.
  const int64_t stride = round_up(std::max<int64_t>(columns, 1), 64);
  return bridge::empty_for_kernels({rows, stride}, options).narrow(1, 0, columns);
}

bool is_ready(const Tensor& matrix) {
  if (matrix.is_cuda()) return true;
  const Tensor lines = is_transposed(matrix) ? matrix.t() : matrix;
  return lines.stride(1) == 1 && lines.stride(0) % kVectorElements == 0 &&
         lines.stride(0) >= lines.size(1) && lines.stride(0) < kMaxDimension / 4 &&
         reinterpret_cast<uintptr_t>(lines.const_data_ptr()) % 16 == 0 &&
         bridge::is_reached_in_place(lines);
}

Tensor ready(const Tensor& matrix) {
  if (is_ready(matrix)) return matrix;
  if (is_transposed(matrix) && matrix.size(0) > 1) return ready(matrix.t()).t();
  Tensor copy = workspace(matrix.size(0), matrix.size(1), matrix.options());
  copy_for_kernels(copy, matrix);
  return copy;
}

void product(const Tensor& result, const Tensor& a, const Tensor& b, const Tensor& addend) {
  if (result.numel() == 0) return;
  if (result.is_cuda()) {
    product_by_torch(result, a, b, addend);
    return;
  }
  const bool direct = is_ready_result(result);
  const Tensor target =
      direct ? result : workspace(result.size(0), result.size(1), result.options());
  launch_product(target, ready(a), ready(b),
                 addend.defined() ? ready(addend.to(at::kFloat)) : addend);
  if (!direct) copy_for_kernels(result, target);
}

// The product alone, for its tests and benchmarks.
TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def("_matmul(Tensor a, Tensor b) -> Tensor");
  m.impl("_matmul", c10::kCPU, &matmul);
}

}  // namespace gpuops::ops::matmul
