// The matrix product behind the ops: torch's for CUDA tensors, and Vulkan kernels for the others.
#pragma once

#include <variant>

#include "ops/product/packed.h"

namespace gpuops::ops::product {

struct PackedOperand {
  Packed weight;
  bool transposed;              // as in a linear layer
  bool may_quantize_a = false;  // by blocks, where that is quicker; see matmul_dots.comp
};
using RightOperand = std::variant<Tensor, PackedOperand>;

// An uninitialized matrix that the product and the other kernels take in place. On the CPU only
// kernels may touch it.
Tensor workspace(int64_t rows, int64_t columns, const at::TensorOptions& options);

// Whether the product takes the matrix where it lies.
bool is_ready(const Tensor& matrix);
// The matrix, or a copy of it that is ready. Saves a matrix that is used twice its second copy.
Tensor ready(const Tensor& matrix);

// result = a @ b + addend, summed in float32. `a` and a floating `b` have one dtype; `result` has
// that or float32, and contiguous rows. `addend` is undefined, one row, or a matrix, which may be
// `result` and may be overwritten.
void multiply(const Tensor& result, const Tensor& a, const RightOperand& b,
              const Tensor& addend = {});

// A sum of products, rounded to the result's type once.
class ProductSum {
 public:
  ProductSum(Tensor result, int64_t terms);
  void add(const Tensor& a, const RightOperand& b);

 private:
  Tensor result_;
  Tensor partial_;
  int64_t left_;
  bool started_ = false;
};

// The most rows of float32 that a matrix on `device` can have, since each lies in one allocation.
// Pieces of this many start at a vector and at a packed tile.
int64_t most_rows(c10::Device device, int64_t columns);
// Covers a matrix's rows with such pieces, of about `wanted` rows if that is fewer: at least one.
// They also start at a `band`.
std::vector<runtime::Chunk> pieces(c10::Device device, int64_t rows, int64_t columns,
                                   int64_t wanted = INT64_MAX, int64_t band = 1);

}  // namespace gpuops::ops::product
