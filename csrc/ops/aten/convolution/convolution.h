// A convolution y = weight * x, and its two adjoints. A transposed convolution is the first
// adjoint.
#pragma once

#include "ops/aten/stencil/stencil.h"

namespace gpuops::ops::convolution {

using stencil::Window;
using stencil::Windows;

struct Geometry {
  Windows windows;
  int64_t axes;
  int64_t groups;
};

// Tensors are volumes: [batch, channel, depth, height, width], and for the weight [y's channel, x's
// channel of the group, taps...]. None is empty, and results are dense. A bias may be undefined.
class Method {
 public:
  virtual ~Method() = default;

  // An x or a y as the others take it. One that is used twice is then copied once.
  virtual Tensor prepared(const Tensor& image) const = 0;
  virtual void gather(const Tensor& y, const Tensor& x, const Tensor& weight,
                      const Tensor& bias) const = 0;
  virtual void scatter(const Tensor& x, const Tensor& y, const Tensor& weight,
                       const Tensor& bias) const = 0;
  // It sums in a fixed order, and returns the sums of y's channels if they come with that.
  virtual Tensor correlate(const Tensor& weight, const Tensor& x, const Tensor& y) const = 0;
};

// products.cpp
std::unique_ptr<Method> by_products(const Geometry& geometry);
// depthwise.cpp: each group is one channel of both x and y.
std::unique_ptr<Method> by_channel(const Geometry& geometry, int64_t batches);

}  // namespace gpuops::ops::convolution
