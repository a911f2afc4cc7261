// Finds where the kernels read and write a product's matrices.
#pragma once

#include "ops/product/kernels.h"

namespace gpuops::ops::product {

constexpr size_t kBatch = 0;
constexpr size_t kRow = 1;
constexpr size_t kColumn = 2;

// Whether the kernels take an operand as lines along k, which is its dimension `k`. They also take
// lines across k; anything else is copied into lines along it.
inline bool is_along_k(const Matrices& operand, size_t k) {
  const size_t side = kRow + kColumn - k;
  return operand.strides[k] == 1 || operand.strides[side] != 1 || operand.sizes[side] == 1;
}

// Matrices where the kernels find them. A dimension of size 1 has the stride 0.
struct Bound {
  Address address = 0;
  int64_t item_size = 0;
  std::array<int64_t, 3> strides{};

  Address at(int64_t batch, int64_t row, int64_t column) const {
    return address +
           (batch * strides[kBatch] + row * strides[kRow] + column * strides[kColumn]) * item_size;
  }
};

Bound bind(runtime::Launch& launch, Matrices matrices, bool may_copy);
// An operand as [batch, side, k]. The `a` of a packed weight must run along k.
Bound bind_operand(runtime::Launch& launch, Matrices operand, bool packed);

}  // namespace gpuops::ops::product
