// The matrix product as its kernels see it.
#pragma once

#include "ops/product/op.h"

namespace gpuops::ops::product {

// A view of [batch, row, column]. It takes no ATen call to make one, nor to transpose it.
using Matrices = runtime::View;

// A tensor of up to three dimensions, with leading ones added. A vector becomes one row.
Matrices matrices(const Tensor& tensor, runtime::Access access = runtime::Access::Read);
Matrices transposed(Matrices matrices);

// More of a product's sum: `a` and `b` go on along k with these floats. Neither has a batch.
struct Adapter {
  Matrices a;
  Matrices b;
};

// An image whose windows are the rows of `a`, or its columns. See shaders/product/windows.glsl.
struct Windowed {
  runtime::View image;  // contiguous, and starting at a vector
  shaders::product::Windows windows;
  bool as_columns;
};

// What a kernel needs to have made of `a`: its ranges, or its quantized copy. Of several products
// with one `a` on the `vulkan` device, the first makes it for all.
struct Prepared {
  c10::Device device;
  Tensor memory;
  uint32_t block = 0;  // of the quantized copy
};

// result = alpha * a @ b + beta * addend, summed in float32. Any of them may have any strides, but
// must lie where kernels can address it.
struct Product {
  uint32_t type;    // of a and b. The result and the addend have that or float32
  Matrices result;  // overlaps nothing, unless it is exactly the addend
  Matrices a;
  Matrices b;
  std::optional<Matrices> addend;  // broadcasts to the result
  float alpha = 1;
  float beta = 1;
  bool batched = false;
  bool of_pixels = false;  // see Shape
  uint32_t grouping = shaders::product::UNGROUPED;
  runtime::View offsets;
  // It stands for `b`. The others are then staged if they must be.
  std::optional<PackedOperand> packed;
  std::optional<Windowed> windowed;  // `a` then gives only the sizes, and it is `of_pixels`
  std::optional<Adapter> adapter;
  uint32_t epilogue = shaders::product::ADDED;
  Prepared* prepared = nullptr;

  // The same sums, as result^T = b^T @ a^T.
  void transpose();
};

void launch_product(c10::Device device, Product product);
// Side by side. None may write what another touches.
void launch_products(c10::Device device, std::span<Product> products);

}  // namespace gpuops::ops::product
