// F.grid_sample in two and three dimensions. See shaders/stencil/grid_sample.comp.
#include "shaders/stencil/grid_sample.comp"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include "device/registration.h"
#include "ops/common.h"
#include "ops/sliced_dispatch.h"

namespace gpuops::ops::grid_sample {
namespace {

namespace shader = shaders::grid_sample;
using device::decline_if;

class Sampler {
 public:
  // `mode` and `padding` are torch's numbers.
  Sampler(const Tensor& x, const Tensor& grid, int64_t axes, int64_t mode, int64_t padding,
          bool aligns_corners)
      : x_(x),
        grid_(grid),
        axes_(axes),
        taps_(mode == 0   ? 2
              : mode == 1 ? 1
                          : 4),
        padding_(padding),
        aligns_corners_(aligns_corners) {
    decline_if(x.dim() != axes + 2 || grid.dim() != x.dim() || grid.size(0) != x.size(0) ||
               grid.size(-1) != axes || !x.is_floating_point() || grid.dtype() != x.dtype() ||
               mode < 0 || mode > (axes == 2 ? 2 : 1) || padding < 0 || padding > 2);
    // Coordinates are float32.
    for (const int64_t side : x.sizes().slice(2)) decline_if(side == 0 || side > 1 << 24);
    const int64_t extent = runtime::read(x, runtime::Layout::Strided).extent() / x.element_size();
    decline_if(std::max({extent, x.numel(), count_points() * std::max(x.size(1), 4 * corners())}) >
               INT32_MAX);
  }

  Tensor sample() const {
    Tensor y = at::empty(result_sizes(), x_.options());
    launch_sampling(y, {}, {}, {});
    return y;
  }

  std::tuple<Tensor, Tensor> gradients(const Tensor& upstream, bool wants_x) const {
    decline_if(upstream.dtype() != x_.dtype() ||
               upstream.sizes() != at::IntArrayRef(result_sizes()));
    const Tensor of_grid = at::empty(grid_.sizes(), grid_.options());
    const Tensor rows = at::empty({corners(), count_points()}, x_.options().dtype(at::kLong));
    const Tensor weights = at::empty_like(rows, at::kFloat);
    if (x_.numel() == 0) return {at::empty_like(x_), of_grid.zero_()};
    launch_sampling(upstream, of_grid, rows, weights);
    if (!wants_x) return {Tensor(), of_grid};

    const int64_t channels = x_.size(1);
    const Tensor slopes = upstream.movedim(1, -1).reshape({count_points(), channels}).contiguous();
    const int64_t pixels = x_.numel() / channels;
    const Tensor sums = at::zeros({pixels + 1, channels}, weights.options());
    for (int64_t corner = 0; corner < corners(); ++corner)
      sums.index_add_(0, rows[corner], slopes.mul(weights[corner].unsqueeze(1)));
    Tensor of_x = at::empty(x_.sizes(), x_.options(), x_.suggest_memory_format());
    of_x.movedim(1, -1).copy_(sums.narrow(0, 0, pixels).view_as(of_x.movedim(1, -1)));
    return {of_x, of_grid};
  }

 private:
  int64_t corners() const { return taps_ * taps_ * (axes_ == 3 ? taps_ : 1); }
  int64_t count_points() const { return grid_.numel() / axes_; }

  c10::DimVector result_sizes() const {
    c10::DimVector sizes(x_.sizes().slice(0, 2));
    sizes.append(grid_.sizes().begin() + 1, grid_.sizes().end() - 1);
    return sizes;
  }

  void launch_sampling(const Tensor& y, const Tensor& of_grid, const Tensor& rows,
                       const Tensor& weights) const {
    if (y.numel() == 0) return;
    const bool backward = of_grid.defined();
    const int64_t channels = x_.size(1);
    runtime::Launch launch(x_.device(), runtime::Overlap::WhenDisjoint);
    decline_if(backward && launch.device().tuning.short_loops && corners() * channels > 60000);
    shader::Parameters p{.x = launch.strided(runtime::read(x_, runtime::Layout::Strided)).address,
                         .grid = launch.dense(runtime::read(grid_)),
                         .y = launch.dense(backward ? runtime::read(y) : runtime::write(y)),
                         .of_grid = launch.dense(runtime::write(of_grid)),
                         .rows = launch.dense(runtime::write(rows)),
                         .weights = launch.dense(runtime::write(weights)),
                         .sizes = {1, 1, 1},
                         .batch_stride = u32(x_.stride(0)),
                         .channel_stride = u32(x_.stride(1)),
                         .batches = u32(x_.size(0)),
                         .channels = u32(channels),
                         .points = u32(count_points() / x_.size(0)),
                         .threads = u32(count_points() * (backward ? 1 : ceil_div(channels, 4)))};
    for (int64_t axis = 0; axis < axes_; ++axis) {
      p.sizes[axis] = u32(x_.size(-1 - axis));
      p.strides[axis] = u32(x_.stride(-1 - axis));
    }
    const uint32_t threads = workgroup_size(launch.device(), 128);
    const auto kernel = shader::grid_sample({.THREADS = threads,
                                             .TYPE = float_type(x_),
                                             .AXES = axes_,
                                             .TAPS = taps_,
                                             .PADDING = padding_,
                                             .ALIGNS_CORNERS = aligns_corners_,
                                             .BACKWARD = backward});
    dispatch_sliced(launch, kernel, p, ceil_div(p.threads, threads),
                    16 * corners() * threads * (backward ? channels : 4));
    launch.finish();
  }

  Tensor x_;
  Tensor grid_;
  int64_t axes_;
  int64_t taps_;
  int64_t padding_;
  bool aligns_corners_;
};

template <int Axes>
Tensor sample(const Tensor& x, const Tensor& grid, int64_t mode, int64_t padding, bool aligns) {
  return Sampler(x, grid, Axes, mode, padding, aligns).sample();
}

template <int Axes>
std::tuple<Tensor, Tensor> differentiate(const Tensor& upstream, const Tensor& x,
                                         const Tensor& grid, int64_t mode, int64_t padding,
                                         bool aligns, std::array<bool, 2> wanted) {
  return Sampler(x, grid, Axes, mode, padding, aligns).gradients(upstream, wanted[0]);
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("grid_sampler_2d", &sample<2>);
  m.add("grid_sampler_3d", &sample<3>);
  m.add("grid_sampler_2d_backward", &differentiate<2>);
  m.add("grid_sampler_3d_backward", &differentiate<3>);
}

}  // namespace gpuops::ops::grid_sample
