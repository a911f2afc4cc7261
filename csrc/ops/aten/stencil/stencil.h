// Ops in which each element gathers a box of its own channel. See shaders/stencil/stencil.comp.
#pragma once

#include "ops/aten/stencil/window.h"
#include "ops/common.h"
#include "shaders/stencil/stencil.comp"

namespace gpuops::ops::stencil {

namespace shader = shaders::stencil;

struct Axis {
  std::vector<shader::Run> runs;
  uint32_t offset_step = 0;
  uint32_t second_step = 0;
  std::vector<shader::Term> terms;
};

// The strides turn a link into its offset and its second number.
Axis axis_of(const Links& links, const Link& offset_strides, const Link& second_strides = {});

// The tensors are volumes, as far as their first two strides go, and `y` is dense.
struct Stencil {
  uint32_t mode;
  Tensor x;
  Tensor y;
  Tensor other;
  Tensor bias;
  std::array<Axis, 3> axes;
};

void launch_stencil(const Stencil& stencil);

// A view as [batch, channel, depth, height, width], of a tensor with `axes` of the last three, and
// perhaps no batch. It declines any other.
Tensor as_volumes(const Tensor& tensor, int64_t axes);

// Uninitialized, with other sizes along the last axes, and in the memory format of `model`.
Tensor empty_with_sides(const Tensor& model, at::IntArrayRef sides);

// An argument has one value for all of `axes`, or one for each. `axis` counts from the depth.
int64_t value_along(at::IntArrayRef values, int64_t axes, int64_t axis, int64_t otherwise);

// It declines windows that are not valid. Their outputs are left to the caller.
Windows windows_of(const Tensor& volumes, int64_t axes, at::IntArrayRef taps,
                   at::IntArrayRef strides, at::IntArrayRef dilations, at::IntArrayRef padding);

c10::DimVector outputs_of(const Windows& windows, int64_t axes);

}  // namespace gpuops::ops::stencil
