// Brings matrices into the form that the product's kernels take.
#include "ops/product/op.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "interop/resident.h"
#include "ops/checks.h"
#include "ops/memory/op.h"
#include "ops/product/kernels.h"
#include "ops/registration.h"

namespace gpuops::ops::product {
namespace {

// Whole cache lines also keep torch's CUDA product on its fast kernels.
int64_t padded_columns(int64_t columns) {
  return round_up(std::max<int64_t>(columns, 1), 64);
}

bool is_transposed(const Tensor& matrix) {
  return matrix.stride(1) != 1 && matrix.stride(0) == 1;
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

Tensor floats_of(const RightOperand& operand, const Tensor& like) {
  const auto* b = std::get_if<PackedOperand>(&operand);
  if (b == nullptr) return std::get<Tensor>(operand);
  const Tensor floats = interop::empty_for_kernels(
      {b->weight.rows(), b->weight.columns.expect_int()}, like.options());
  launch_dequantize(b->weight, floats);
  return b->transposed ? floats.t() : floats;
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  const Checker check("_matmul", "a", a);
  check.floating("a", a);
  check.dtype("b", b, a.scalar_type());
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0),
              "_matmul: expected shapes [m, k] and [k, n], got ", a.sizes(), " and ", b.sizes());
  Tensor result = interop::empty_beside(a, {a.size(0), b.size(1)}, a.scalar_type());
  multiply(result, a, b);
  return result;
}

}  // namespace

Tensor workspace(int64_t rows, int64_t columns, const at::TensorOptions& options) {
  return interop::empty_for_kernels({rows, padded_columns(columns)}, options).narrow(1, 0, columns);
}

bool is_ready(const Tensor& matrix) {
  if (!matrix.is_cpu()) return true;
  const Tensor lines = is_transposed(matrix) ? matrix.t() : matrix;
  return lines.stride(1) == 1 && lines.stride(0) < kMaxDimension &&
         reinterpret_cast<uintptr_t>(lines.const_data_ptr()) % lines.element_size() == 0 &&
         runtime::read(lines).extent() <= interop::largest_allocation() &&
         interop::is_reached_in_place(lines);
}

Tensor ready(const Tensor& matrix) {
  if (is_ready(matrix)) return matrix;
  if (is_transposed(matrix) && matrix.size(0) > 1) return ready(matrix.t()).t();
  Tensor copy = workspace(matrix.size(0), matrix.size(1), matrix.options());
  copy_for_kernels(copy, matrix);
  return copy;
}

void multiply(const Tensor& result, const Tensor& a, const RightOperand& b, const Tensor& addend) {
  if (result.numel() == 0) return;
  const auto* packed = std::get_if<PackedOperand>(&b);
  // Such a call reads the weight once, so one submission that stages the rest is quickest.
  const bool brief = packed != nullptr && packed->transposed && a.size(0) <= kFewPackedRows;
  const bool has_kernel_type =
      !addend.defined() || addend.dtype() == a.dtype() || addend.dtype() == at::kFloat;
  Tensor added = has_kernel_type ? addend : readable(addend).to(at::kFloat);
  if (result.is_cuda() && !brief) {
    if (added.defined() && added.dim() == 1) added = added.to(result.dtype());
    product_by_torch(result, a, floats_of(b, a), added);
    return;
  }
  const auto prepared = [&](const Tensor& matrix) {
    return brief ? matrix : ready(matrix.dim() == 1 ? matrix.unsqueeze(0) : matrix);
  };
  const bool direct = brief || is_ready(result);
  const Tensor target =
      direct ? result : workspace(result.size(0), result.size(1), result.options());
  const Tensor left = prepared(a);
  const Tensor right = packed == nullptr ? ready(std::get<Tensor>(b)) : Tensor();
  Product product{.type = float_type(a),
                  .result = matrices(target, runtime::Access::Write),
                  .a = matrices(left),
                  .b = matrices(right)};
  if (packed != nullptr)
    product.packed = {packed->weight.aligned(), packed->transposed, packed->may_quantize_a};
  if (added.defined()) {
    added = prepared(added);
    product.addend = matrices(added);
  }
  launch_product(result.device(), std::move(product));
  if (!direct) copy_for_kernels(result, target);
}

ProductSum::ProductSum(Tensor result, int64_t terms) : result_(std::move(result)), left_(terms) {
  // Two terms may be rounded one by one, which spares CUDA tensors the float32 copy.
  const bool precise_enough =
      result_.scalar_type() == at::kFloat || (result_.is_cuda() && terms <= 2);
  partial_ = terms == 1 || (precise_enough && is_ready(result_))
                 ? result_
                 : workspace(result_.size(0), result_.size(1), result_.options().dtype(at::kFloat));
}

void ProductSum::add(const Tensor& a, const RightOperand& b) {
  multiply(--left_ == 0 ? result_ : partial_, a, b,
           std::exchange(started_, true) ? partial_ : Tensor());
}

int64_t most_rows(c10::Device device, int64_t columns) {
  if (device.is_cuda()) return kMaxDimension;
  const int64_t rows = interop::largest_allocation() / (4 * padded_columns(columns));
  return std::max<int64_t>(rows / 64 * 64, 64);
}

std::vector<runtime::Chunk> pieces(c10::Device device, int64_t rows, int64_t columns,
                                   int64_t wanted, int64_t band) {
  const int64_t step =
      round_up(std::clamp<int64_t>(wanted / 64 * 64, 64, most_rows(device, columns)), band);
  std::vector<runtime::Chunk> all;
  for (int64_t first = 0; first < rows || all.empty(); first += step) {
    all.push_back({first, std::min(step, rows - first)});
  }
  return all;
}

// The product alone, for its tests and benchmarks.
TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def("_matmul(Tensor a, Tensor b) -> Tensor");
  m.impl("_matmul", c10::kCPU, &matmul);
}

}  // namespace gpuops::ops::product
