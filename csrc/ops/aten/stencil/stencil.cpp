#include "ops/aten/stencil/stencil.h"

#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/sliced_dispatch.h"

namespace gpuops::ops::stencil {
namespace {

using at::IntArrayRef;
using device::decline_if;
using runtime::Layout;

// Taps along each axis, for one thread.
using Counts = std::array<int64_t, 3>;

int64_t volume_of(const Counts& counts) {
  return counts[0] * counts[1] * counts[2];
}

struct Sharing {
  Counts usual;
  Counts most;
  uint32_t bits = 0;  // as the shader takes them
  int64_t sharers = 1;

  explicit Sharing(const std::array<Axis, 3>& axes) {
    for (size_t i = 0; i < 3; ++i) {
      int64_t sum = 0;
      most[i] = 1;
      for (const shader::Run& run : axes[i].runs) {
        sum += run.count;
        most[i] = std::max<int64_t>(most[i], run.count);
      }
      usual[i] = std::max<int64_t>(ceil_div(sum, std::ssize(axes[i].runs)), 1);
    }
  }

  // Innermost first, so that sharers read neighbours.
  void double_sharers() {
    const size_t axis = most[2] > 1 ? 2 : most[1] > 1 ? 1 : 0;
    usual[axis] = ceil_div(usual[axis], 2);
    most[axis] = ceil_div(most[axis], 2);
    bits += 1U << 8 * (2 - axis);
    sharers *= 2;
  }
};

Sharing plan_sharing(const std::array<Axis, 3>& axes, int64_t threads) {
  Sharing sharing(axes);
  while (sharing.sharers < threads && (volume_of(sharing.most) > 2048 ||
                                       (sharing.sharers < 32 && volume_of(sharing.usual) > 64))) {
    sharing.double_sharers();
  }
  return sharing;
}

void bind_axes(runtime::Launch& launch, const std::array<Axis, 3>& axes, shader::Parameters& p) {
  std::vector<shader::Run> runs;
  std::vector<shader::Term> terms;
  for (size_t i = 0; i < 3; ++i) {
    const Axis& axis = axes[2 - i];
    p.sizes[i] = u32(std::ssize(axis.runs));
    p.offset_steps[i] = axis.offset_step;
    p.second_steps[i] = axis.second_step;
    for (shader::Run run : axis.runs) {
      run.second += terms.size();
      runs.push_back(run);
    }
    terms.insert(terms.end(), axis.terms.begin(), axis.terms.end());
  }
  p.runs = launch.constants(std::as_bytes(std::span(runs)));
  p.terms = terms.empty() ? p.runs : launch.constants(std::as_bytes(std::span(terms)));
}

}  // namespace

Axis axis_of(const Links& links, const Link& offset_strides, const Link& second_strides) {
  Axis axis{.offset_step = u32(links.step.dot(offset_strides)),
            .second_step = u32(links.step.dot(second_strides))};
  for (const auto& [link, count] : links.runs) {
    // Lavapipe may load for a tap that it does not take.
    const Link first = count > 0 ? link : Link();
    axis.runs.push_back(
        {u32(first.dot(offset_strides)), u32(first.dot(second_strides)), u32(count)});
  }
  return axis;
}

void launch_stencil(const Stencil& stencil) {
  const auto& [mode, x, y, other, bias, axes] = stencil;
  if (y.numel() == 0) return;
  const std::array views{
      runtime::read(x, Layout::Strided), runtime::write(y, Layout::Strided),
      (mode == shader::LARGEST ? runtime::write : runtime::read)(other, Layout::Strided)};
  for (const runtime::View& view : views) decline_if(view.extent() / view.item_size > UINT32_MAX);
  decline_if(mode == shader::COPY ? x.element_size() > 8 : !is_float_type(x.scalar_type()));

  runtime::Launch launch(x.device(), runtime::Overlap::WhenDisjoint);
  const uint32_t threads = workgroup_size(launch.device(), 256);
  const Sharing sharing = plan_sharing(axes, threads);
  decline_if(launch.device().tuning.short_loops && volume_of(sharing.most) > 20000);
  shader::Parameters p{.x = launch.strided(views[0]).address,
                       .y = launch.strided(views[1]).address,
                       .other = launch.strided(views[2]).address,
                       .bias = launch.dense(runtime::read(bias)),
                       .sharer_bits = sharing.bits,
                       .channels = u32(y.size(1)),
                       .channels_last = y.is_contiguous() ? 0U : 1U,
                       .boxes = u32(y.numel() / y.size(1) * ceil_div(y.size(1), 4))};
  for (const int64_t dim : {0, 1}) {
    p.x_strides[dim] = u32(x.stride(dim));
    if (other.defined()) p.other_strides[dim] = u32(other.stride(dim));
  }
  bind_axes(launch, axes, p);
  const auto kernel = shader::stencil({.THREADS = threads,
                                       .TYPE = mode == shader::COPY ? FLOAT32 : float_type(x),
                                       .MODE = mode,
                                       .BYTES = y.element_size(),
                                       .BIASED = bias.defined()});
  dispatch_sliced(launch, kernel, p, ceil_div(int64_t{p.boxes}, threads / sharing.sharers),
                  int64_t{32} * threads * (volume_of(sharing.usual) + 1));
  launch.finish();
}

Tensor as_volumes(const Tensor& tensor, int64_t axes) {
  decline_if(tensor.dim() != axes + 1 && tensor.dim() != axes + 2);
  Tensor volumes = tensor.dim() == axes + 1 ? tensor.unsqueeze(0) : tensor;
  while (volumes.dim() < 5) volumes = volumes.unsqueeze(2);
  decline_if(std::ranges::min(volumes.sizes().slice(1)) == 0);
  return volumes;
}

Tensor empty_with_sides(const Tensor& model, IntArrayRef sides) {
  c10::DimVector sizes(model.sizes());
  std::ranges::copy(sides, sizes.end() - sides.size());
  const bool has_batch = sizes.size() == sides.size() + 2;
  return at::empty(sizes, model.options(),
                   has_batch ? model.suggest_memory_format() : at::MemoryFormat::Contiguous);
}

int64_t value_along(IntArrayRef values, int64_t axes, int64_t axis, int64_t otherwise) {
  decline_if(values.size() != 1 && std::ssize(values) != axes);
  return axis < 3 - axes ? otherwise : values[values.size() == 1 ? 0 : axis - (3 - axes)];
}

Windows windows_of(const Tensor& volumes, int64_t axes, IntArrayRef taps, IntArrayRef strides,
                   IntArrayRef dilations, IntArrayRef padding) {
  Windows windows;
  for (int64_t axis = 0; axis < 3; ++axis) {
    windows[axis] = {.inputs = volumes.size(2 + axis),
                     .taps = value_along(taps, axes, axis, 1),
                     .stride = value_along(strides, axes, axis, 1),
                     .dilation = value_along(dilations, axes, axis, 1),
                     .padding = value_along(padding, axes, axis, 0)};
    decline_if(!windows[axis].is_valid());
  }
  return windows;
}

c10::DimVector outputs_of(const Windows& windows, int64_t axes) {
  c10::DimVector outputs;
  for (const Window& window : std::span(windows).last(axes)) {
    decline_if(window.outputs < 1 || !window.is_valid());
    outputs.push_back(window.outputs);
  }
  return outputs;
}

}  // namespace gpuops::ops::stencil
