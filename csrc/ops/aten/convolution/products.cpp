// Convolutions as matrix products that read an image's windows where they lie. A group is a matrix
// of the batch. The products need the channels last, so any other layout is copied in and out.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "device/registration.h"
#include "ops/aten/convolution/convolution.h"
#include "ops/checks.h"
#include "ops/product/kernels.h"

namespace gpuops::ops::convolution {
namespace {

using product::matrices;
using product::Product;

// A longer sum would keep one workgroup busy for too long.
constexpr int64_t kMostPlaces = int64_t{1} << 20;

Tensor channels_last(const Tensor& volumes) {
  return volumes.permute({0, 2, 3, 4, 1});
}

// Contiguous, with zeros to make the last dimension whole vectors.
Tensor in_vectors(const Tensor& tensor) {
  const int64_t length = tensor.size(-1);
  c10::DimVector sizes(tensor.sizes());
  sizes.back() = round_up(length, 16 / tensor.element_size());
  if (sizes.back() == length) return aligned(tensor);
  Tensor padded = at::zeros(sizes, tensor.options());
  padded.narrow(-1, 0, length).copy_(tensor);
  return padded;
}

// [group, pixel, channel] of a contiguous tensor that ends in the groups' channels.
Tensor by_group(const Tensor& pixels, int64_t groups, int64_t channels) {
  return pixels.view({-1, groups, channels}).transpose(0, 1);
}

// Makes `a` the windows of an image, [batch, depth, height, width, group, channel], or with
// `as_columns` a range of them along k. A dilation may be negative.
void set_windows(Product& product, const Tensor& image, const Windows& windows,
                 std::optional<runtime::Chunk> as_columns = {}) {
  const int64_t groups = image.size(4);
  const int64_t channels = image.size(5);
  shaders::product::Windows own{.pixel_quads = u32(groups * channels / 4),
                                .tap_quads = u32(channels / 4),
                                .first_k = u32(as_columns ? as_columns->first : 0)};
  int64_t places = image.size(0);
  int64_t items = channels;
  bool is_pointwise = true;
  for (size_t i = 0; i < 3; ++i) {
    const Window& window = windows[2 - i];
    own.sizes[i] = u32(window.inputs);
    own.places[i] = u32(window.outputs);
    own.taps[i] = u32(window.taps);
    own.strides[i] = u32(window.stride);
    own.dilations[i] = u32(window.dilation);
    own.origin[i] = u32(-window.padding);
    places *= window.outputs;
    items *= window.taps;
    is_pointwise &= window.taps == 1 && window.stride == 1 && window.padding == 0 &&
                    window.inputs == window.outputs;
  }
  device::decline_if(std::max({places, items, image.numel() / 8}) >= kMaxDimension);
  // One pixel for each image is a linear layer.
  product.of_pixels = !is_pointwise || places > image.size(0);
  if (is_pointwise) {
    const Tensor pixels = by_group(image, groups, channels);
    product.a =
        matrices(as_columns ? pixels.narrow(1, as_columns->first, as_columns->count).mT() : pixels);
    return;
  }
  product.a = {
      .sizes = {groups, as_columns ? items : places, as_columns ? as_columns->count : items}};
  product.windowed = {runtime::read(image), own, as_columns.has_value()};
}

// result[pixel, group, column] = windows @ lines[group, column]^T + bias[group, column]
void multiply(const Tensor& result, const Tensor& image, const Windows& windows,
              const Tensor& lines, const Tensor& bias) {
  const int64_t groups = lines.size(0);
  Product product{
      .type = float_type(image),
      .result = matrices(by_group(result, groups, lines.size(1)), runtime::Access::Write),
      .b = matrices(lines.mT())};
  const Tensor addend = bias.defined() ? bias.reshape({groups, 1, -1}) : Tensor();
  if (addend.defined()) product.addend = matrices(addend);
  set_windows(product, image, windows);
  product::launch_product(image.device(), std::move(product));
}

void multiply_into(const Tensor& volumes, const Tensor& image, const Windows& windows,
                   const Tensor& lines, const Tensor& bias) {
  const Tensor target = channels_last(volumes);
  const Tensor result =
      target.is_contiguous() ? target : at::empty(target.sizes(), target.options());
  multiply(result, image, windows, lines, bias);
  if (!result.is_same(target)) target.copy_(result);
}

// Along one axis, the taps that start at `first`, `first + 1` and so on, and go on a period apart.
// Each such phase reaches its own elements of x, through a convolution with a stride of 1.
struct Phases {
  int64_t first;
  int64_t count;
  int64_t taps;
};
using Box = std::array<Phases, 3>;

// The first phases may have one tap more than the rest. Zeros would even that out, but would also
// carry an infinity to elements that it does not reach.
c10::SmallVector<Phases, 2> phases_of(const Window& window) {
  const int64_t taps = window.taps / window.period();
  const int64_t longer = window.taps % window.period();
  c10::SmallVector<Phases, 2> phases;
  if (longer > 0) phases.push_back({0, longer, taps + 1});
  if (taps > 0) phases.push_back({longer, window.period() - longer, taps});
  return phases;
}

class Products final : public Method {
 public:
  explicit Products(const Geometry& geometry)
      : windows_(geometry.windows), groups_(geometry.groups) {}

  Tensor prepared(const Tensor& image) const override {
    return in_vectors(channels_last(image).unflatten(4, {groups_, -1}));
  }

  void gather(const Tensor& y, const Tensor& x, const Tensor& weight,
              const Tensor& bias) const override {
    const Tensor lines = in_vectors(channels_last(weight));
    multiply_into(y, x, windows_, lines.view({groups_, weight.size(0) / groups_, -1}), bias);
  }

  void scatter(const Tensor& x, const Tensor& y, const Tensor& weight,
               const Tensor& bias) const override {
    if (std::ranges::any_of(windows_, [](const Window& window) { return window.stride > 1; })) {
      scatter_by_phases(x, y, weight, bias);
      return;
    }
    Box box{};
    for (size_t axis = 0; axis < 3; ++axis) box[axis] = {0, 1, windows_[axis].taps};
    Windows windows = reversed(box);
    for (size_t axis = 0; axis < 3; ++axis) {
      windows[axis].outputs = windows_[axis].inputs;
      windows[axis].padding = -windows_[axis].padding;
    }
    multiply_into(x, y, windows, lines_of(weight, box), bias);
  }

  Tensor correlate(const Tensor& weight, const Tensor& x, const Tensor& y) const override {
    const int64_t columns = weight.size(0) / groups_;
    const Tensor slopes = by_group(y, groups_, y.size(5)).narrow(2, 0, columns);
    const int64_t places = slopes.size(1);
    const int64_t step =
        ceil_div(places, ceil_div(places, tuned("convolution.places", kMostPlaces)));
    const Tensor sums =
        at::empty({groups_, weight.size(2), weight.size(3), weight.size(4), x.size(5), columns},
                  x.options().dtype(step < places ? at::kFloat : x.scalar_type()));
    const Tensor result = sums.view({groups_, -1, columns});
    for (int64_t first = 0; first < places; first += step) {
      const runtime::Chunk own{first, std::min(step, places - first)};
      Product product{.type = float_type(x),
                      .result = matrices(result, runtime::Access::Write),
                      .b = matrices(slopes.narrow(1, own.first, own.count))};
      if (first > 0) product.addend = matrices(result);
      set_windows(product, x, windows_, own);
      product::launch_product(x.device(), std::move(product));
    }
    weight.unflatten(0, {groups_, columns})
        .copy_(sums.narrow(4, 0, weight.size(1)).permute({0, 5, 4, 1, 2, 3}));
    return {};
  }

 private:
  // The windows over y that give all that some phases reach.
  Windows reversed(const Box& box) const {
    Windows windows;
    for (size_t axis = 0; axis < 3; ++axis) {
      const Window& window = windows_[axis];
      const int64_t apart = window.dilation * window.period() / window.stride;
      windows[axis] = {.inputs = window.outputs,
                       .outputs = window.outputs + (box[axis].taps - 1) * apart,
                       .taps = box[axis].taps,
                       .dilation = -apart};
    }
    return windows;
  }

  // [group, phases and x's channel, taps and y's channel]
  Tensor lines_of(const Tensor& weight, const Box& box) const {
    const int64_t rows = weight.size(0) / groups_;
    c10::DimVector sizes{groups_, 0, 0, 0, weight.size(1), 0, 0, 0, rows};
    c10::DimVector strides{rows * weight.stride(0), 0, 0, 0, weight.stride(1), 0, 0, 0,
                           weight.stride(0)};
    int64_t offset = weight.storage_offset();
    int64_t columns = weight.size(1);
    for (int64_t axis = 0; axis < 3; ++axis) {
      const int64_t stride = weight.stride(2 + axis);
      std::tie(sizes[1 + axis], strides[1 + axis]) = std::pair(box[axis].count, stride);
      std::tie(sizes[5 + axis], strides[5 + axis]) =
          std::pair(box[axis].taps, stride * windows_[axis].period());
      offset += box[axis].first * stride;
      columns *= box[axis].count;
    }
    return in_vectors(weight.as_strided(sizes, strides, offset)).view({groups_, columns, -1});
  }

  // `padded` is x with its padding, and with the channels last.
  void scatter_box(const Tensor& padded, const Tensor& y, const Tensor& weight, const Tensor& bias,
                   const Box& box) const {
    const Windows windows = reversed(box);
    const int64_t channels = weight.size(1);
    c10::DimVector sizes{padded.size(0), 0, 0, 0, groups_, 0, 0, 0, channels};
    c10::DimVector strides{padded.stride(0), 0, 0, 0, channels, 0, 0, 0, 1};
    int64_t offset = 0;
    for (int64_t axis = 0; axis < 3; ++axis) {
      const int64_t stride = padded.stride(1 + axis);
      const Window& window = windows_[axis];
      std::tie(sizes[1 + axis], strides[1 + axis]) =
          std::pair(windows[axis].outputs, stride * window.stride);
      std::tie(sizes[5 + axis], strides[5 + axis]) =
          std::pair(box[axis].count, stride * window.dilation);
      offset += box[axis].first * strides[5 + axis];
    }
    const Tensor lines = lines_of(weight, box);
    const Tensor result = at::empty(sizes, padded.options());
    multiply(result, y, windows, lines,
             bias.defined()
                 ? bias.unflatten(0, {groups_, 1, -1}).expand({-1, lines.size(1) / channels, -1})
                 : bias);
    padded.as_strided(sizes, strides, offset).copy_(result);
  }

  void scatter_by_phases(const Tensor& x, const Tensor& y, const Tensor& weight,
                         const Tensor& bias) const {
    c10::DimVector sizes(channels_last(x).sizes());
    for (size_t axis = 0; axis < 3; ++axis) {
      const Window& window = windows_[axis];
      sizes[1 + axis] = std::max(window.padding + window.inputs,
                                 (window.outputs - 1) * window.stride + window.span());
    }
    Tensor padded = at::empty(sizes, x.options());
    bias.defined() ? padded.copy_(bias) : padded.zero_();
    for (const Phases& depth : phases_of(windows_[0])) {
      for (const Phases& height : phases_of(windows_[1])) {
        for (const Phases& width : phases_of(windows_[2]))
          scatter_box(padded, y, weight, bias, {depth, height, width});
      }
    }
    for (int64_t axis = 0; axis < 3; ++axis)
      padded = padded.narrow(1 + axis, windows_[axis].padding, windows_[axis].inputs);
    channels_last(x).copy_(padded);
  }

  Windows windows_;
  int64_t groups_;
};

}  // namespace

std::unique_ptr<Method> by_products(const Geometry& geometry) {
  return std::make_unique<Products>(geometry);
}

}  // namespace gpuops::ops::convolution
