// Depthwise convolutions, which would leave a product's tiles all but empty.
#include "shaders/convolution/depthwise.comp"

#include <ATen/ops/empty.h>

#include "ops/aten/convolution/convolution.h"
#include "ops/checks.h"
#include "ops/sliced_dispatch.h"

namespace gpuops::ops::convolution {
namespace {

namespace shader = shaders::depthwise;
using stencil::axis_of;
using stencil::Stencil;

constexpr int64_t kMostTaps = 256;

// Any windows, as stencils.
class Stencils final : public Method {
 public:
  explicit Stencils(const Windows& windows) : windows_(windows) {}

  Tensor prepared(const Tensor& image) const override { return image; }

  void gather(const Tensor& y, const Tensor& x, const Tensor& weight,
              const Tensor& bias) const override {
    Stencil own{stencil::shader::PAIRED, x, y, for_each_image(weight, x), bias};
    for (int64_t axis = 0; axis < 3; ++axis) {
      own.axes[axis] = axis_of(windows_[axis].of_outputs(), {.input = x.stride(2 + axis)},
                               {.tap = weight.stride(2 + axis)});
    }
    launch_stencil(own);
  }

  void scatter(const Tensor& x, const Tensor& y, const Tensor& weight,
               const Tensor& bias) const override {
    Stencil own{stencil::shader::PAIRED, y, x, for_each_image(weight, y), bias};
    for (int64_t axis = 0; axis < 3; ++axis) {
      own.axes[axis] = axis_of(windows_[axis].of_inputs(), {.output = y.stride(2 + axis)},
                               {.tap = weight.stride(2 + axis)});
    }
    launch_stencil(own);
  }

  Tensor correlate(const Tensor& weight, const Tensor& x, const Tensor& y) const override {
    const Tensor parts = at::empty(
        for_each_image(weight, x).sizes(), x.options().dtype(at::kFloat),
        x.stride(1) == 1 ? at::MemoryFormat::ChannelsLast3d : at::MemoryFormat::Contiguous);
    Stencil own{stencil::shader::PAIRED, x, parts, y};
    for (int64_t axis = 0; axis < 3; ++axis) {
      own.axes[axis] = axis_of(windows_[axis].of_taps(), {.input = x.stride(2 + axis)},
                               {.output = y.stride(2 + axis)});
    }
    launch_stencil(own);
    weight.select(1, 0).copy_(parts.sum(0));
    return {};
  }

 private:
  static Tensor for_each_image(const Tensor& weight, const Tensor& images) {
    return weight.transpose(0, 1).expand({images.size(0), -1, -1, -1, -1});
  }

  Windows windows_;
};

// Windows along rows with a stride of 1, as in hybrid language models. See depthwise.comp.
class Rows final : public Method {
 public:
  explicit Rows(const Window& window) : window_(window) {}

  Tensor prepared(const Tensor& image) const override { return image.contiguous(); }

  void gather(const Tensor& y, const Tensor& x, const Tensor& weight,
              const Tensor& bias) const override {
    launch_rows(x, y, weight, bias, {}, false);
  }

  void scatter(const Tensor& x, const Tensor& y, const Tensor& weight,
               const Tensor& bias) const override {
    launch_rows(y, x, weight, bias, {}, true);
  }

  Tensor correlate(const Tensor& weight, const Tensor& x, const Tensor& y) const override {
    const Tensor parts = at::empty({x.size(0), x.size(1), count_pieces(y), window_.taps + 1},
                                   x.options().dtype(at::kFloat));
    launch_rows(x, y, weight, {}, parts, false);
    const Tensor sums = parts.sum(at::IntArrayRef{0, 2});
    weight.squeeze({1, 2, 3}).copy_(sums.narrow(1, 0, window_.taps));
    return sums.select(1, window_.taps);
  }

 private:
  static int64_t count_pieces(const Tensor& y) {
    const int64_t piece = int64_t{16} * shader::PIECE_VECTORS / y.element_size();
    return std::max<int64_t>((y.size(4) + piece / 2) / piece, 1);
  }

  // `sums` is defined for the weights' gradient alone.
  void launch_rows(const Tensor& x, const Tensor& y, const Tensor& weight, const Tensor& bias,
                   const Tensor& sums, bool flipped) const {
    const bool of_weights = sums.defined();
    const int64_t taps = window_.taps;
    runtime::Launch launch(x.device(), runtime::Overlap::WhenDisjoint);
    const vulkan::Tuning& tuning = launch.device().tuning;
    const auto kernel = shader::depthwise(
        {.THREADS = workgroup_size(launch.device(), 128),
         .TYPE = float_type(x),
         .TAPS = window_.dilation == 1 && taps <= 9 ? taps : 1,
         .FLIPPED = flipped,
         .OF_WEIGHTS = of_weights,
         .BIASED = bias.defined(),
         .TURNS = tuned("depthwise.turns", tuning.slow_compiler || tuning.few_registers ? 1 : 4)});
    const shader::Parameters p{
        .x = launch.dense(runtime::read(x)),
        .y = launch.dense(of_weights ? runtime::read(y) : runtime::write(y)),
        .weight = launch.dense(runtime::read(weight)),
        .bias = launch.dense(runtime::read(bias)),
        .sums = launch.dense(runtime::write(sums)),
        .rows = u32(x.size(0) * x.size(1)),
        .channels = u32(x.size(1)),
        .pieces = u32(count_pieces(y)),
        .x_length = u32(x.size(4)),
        .y_length = u32(y.size(4)),
        .taps = u32(taps),
        .dilation = u32(taps > 1 ? window_.dilation : 1),
        .padding =
            static_cast<int32_t>(flipped ? window_.span() - 1 - window_.padding : window_.padding)};
    const int64_t vectors = ceil_div(y.numel() * y.element_size(), 16);
    const int64_t groups = ceil_div(int64_t{p.rows} * p.pieces, kernel.THREADS / shader::SHARERS);
    dispatch_sliced(launch, kernel, p, groups,
                    ceil_div(vectors, groups) * 32 * (taps / kernel.TAPS));
    launch.finish();
  }

  Window window_;
};

}  // namespace

std::unique_ptr<Method> by_channel(const Geometry& geometry, int64_t batches) {
  const Window& row = geometry.windows[2];
  const int64_t longest = std::max(row.inputs + 2 * row.padding, row.taps);
  if (geometry.axes == 1 && row.stride == 1 && row.taps <= kMostTaps &&
      row.outputs == row.count_outputs() && batches * geometry.groups * longest < kMaxDimension) {
    return std::make_unique<Rows>(row);
  }
  return std::make_unique<Stencils>(geometry.windows);
}

}  // namespace gpuops::ops::convolution
