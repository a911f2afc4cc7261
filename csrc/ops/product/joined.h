// Linear layers that share an input, each with a bias and a low-rank adapter in its one product.
#pragma once

#include "ops/product/packed.h"

namespace gpuops::ops::product {

// x @ weight^T + addend + scale * (x or `dropped`) @ down^T @ up^T. Any part may be absent, but for
// both the weight and the adapter. The same structure holds the gradients of one.
struct Layer {
  std::optional<Packed> packed;
  Tensor weight;
  Tensor addend;  // a bias, or a matrix
  Tensor down;
  Tensor up;
  Tensor dropped;
  float scale = 1;
  Tensor hidden;  // scale * input @ down^T, from the forward pass

  bool has_weight() const { return packed || weight.defined(); }
  int64_t outputs() const {
    return packed ? packed->rows() : (weight.defined() ? weight : up).size(0);
  }
};

// All tensors are matrices on the `vulkan` device, of x's dtype but for a bias. With an `epilogue`,
// the first of two layers is a gate, and there is one result.
std::vector<Tensor> project(const Tensor& x, std::span<Layer> layers, uint32_t epilogue,
                            bool may_quantize_x);

// Fills those of the gradients that are defined. They may be float32. A layer whose `upstream` is
// undefined is passed over.
void project_backward(const Tensor& x, std::span<const Layer> layers, at::TensorList upstream,
                      const Tensor& of_x, std::span<const Layer> gradients);

}  // namespace gpuops::ops::product
