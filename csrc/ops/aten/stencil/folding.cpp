// F.unfold, which lists an image's windows as [batch, channel and tap, place], and F.fold, which
// adds them up again.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/aten/stencil/stencil.h"

namespace gpuops::ops::stencil {
namespace {

using at::IntArrayRef;
using device::decline_if;

Windows windows_in(const Tensor& image, IntArrayRef taps, IntArrayRef dilations,
                   IntArrayRef padding, IntArrayRef strides) {
  Windows windows = windows_of(as_volumes(image, 2), 2, taps, strides, dilations, padding);
  for (Window& window : windows) {
    window.outputs = window.count_outputs();
    decline_if(window.outputs < 1);
  }
  return windows;
}

Tensor unfold(const Tensor& x, IntArrayRef taps, IntArrayRef dilations, IntArrayRef padding,
              IntArrayRef strides) {
  const auto [depth, height, width] = windows_in(x, taps, dilations, padding, strides);
  Tensor view =
      height.padding + width.padding == 0
          ? x
          : at::constant_pad_nd(x, {width.padding, width.padding, height.padding, height.padding});
  // Each puts its taps last, which leaves the width next to last.
  for (const Window& window : {height, width})
    view =
        view.unfold(-2, window.span(), window.stride).slice(-1, 0, window.span(), window.dilation);
  return view.movedim({-4, -3}, {-2, -1})
      .clone(at::MemoryFormat::Contiguous)
      .flatten(-2)
      .flatten(-4, -2);
}

Tensor fold(const Tensor& columns, IntArrayRef sides, IntArrayRef taps, IntArrayRef dilations,
            IntArrayRef padding, IntArrayRef strides) {
  decline_if(sides.size() != 2 || taps.size() != 2 || (columns.dim() != 2 && columns.dim() != 3) ||
             std::min({sides[0], sides[1], taps[0], taps[1]}) < 1 ||
             columns.size(-2) % taps[0] != 0 || columns.size(-2) / taps[0] % taps[1] != 0);
  c10::DimVector sizes(columns.sizes().slice(0, columns.dim() - 2));
  sizes.append({columns.size(-2) / taps[0] / taps[1], sides[0], sides[1]});
  Tensor y = at::empty(sizes, columns.options());
  const Windows windows = windows_in(y, taps, dilations, padding, strides);
  decline_if(columns.size(-1) != windows[1].outputs * windows[2].outputs);

  const Tensor batch = columns.dim() == 2 ? columns.unsqueeze(0) : columns;
  const Tensor x = batch.unflatten(2, {1, windows[1].outputs, windows[2].outputs})
                       .unflatten(1, {y.size(-3), 1, taps[0], taps[1]});
  Stencil stencil{shader::SUM, x, as_volumes(y, 2)};
  for (int64_t axis = 0; axis < 3; ++axis) {
    stencil.axes[axis] = axis_of(windows[axis].of_inputs(),
                                 {.output = x.stride(5 + axis), .tap = x.stride(2 + axis)});
    stencil.axes[axis].terms = {{.weight = 1}};
  }
  launch_stencil(stencil);
  return y;
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("im2col", &unfold, {.any_dtype = true});
  m.derive("im2col", {"im2col.out"});
  m.add("col2im", &fold);
  m.derive("col2im", {"col2im.out"});
}

}  // namespace gpuops::ops::stencil
