// Interpolation, and padding by reflection or replication: each output is a weighted sum of a few
// inputs along each axis. The weights come from torch's own functions, so they round as its do.
#include <ATen/native/UpSample.h>

#include "device/registration.h"
#include "ops/aten/stencil/stencil.h"

namespace gpuops::ops::stencil {
namespace {

namespace native = at::native;
using at::IntArrayRef;
using device::decline_if;
using Scale = std::optional<double>;

enum class Method : uint8_t {
  Nearest,
  NearestExact,
  Reflect,
  Replicate,
  // Those above copy one input.
  Linear,
  Cubic,
  SmoothLinear,
  SmoothCubic,
};

struct Side {
  int64_t inputs = 1;
  int64_t outputs = 1;
  Scale scale;
  bool aligns_corners = false;
  int64_t padding = 0;  // before the inputs
};

struct Share {
  int64_t input;
  int64_t output;
  float weight;
};

int64_t source_of(Method method, const Side& side, int64_t output) {
  if (method == Method::Nearest)
    return native::nearest_idx(output, side.inputs, side.outputs, side.scale);
  if (method == Method::NearestExact)
    return native::nearest_exact_idx(output, side.inputs, side.outputs, side.scale);
  const int64_t last = side.inputs - 1;
  const int64_t position = output - side.padding;
  return method == Method::Replicate ? std::clamp<int64_t>(position, 0, last)
                                     : last - std::abs(last - std::abs(position));
}

void add_linear(std::vector<Share>& shares, const Side& side, float scale, int64_t output) {
  std::array<Share, 2> own{{{.output = output}, {.output = output}}};
  native::compute_source_index_and_lambda(own[0].input, own[1].input, own[0].weight, own[1].weight,
                                          scale, output, side.inputs, side.outputs,
                                          side.aligns_corners);
  shares.insert(shares.end(), own.begin(), own.end());
}

void add_cubic(std::vector<Share>& shares, const Side& side, float scale, int64_t output) {
  int64_t before = 0;
  float fraction = 0;
  native::guard_index_and_lambda(
      native::area_pixel_compute_source_index(scale, output, side.aligns_corners, true),
      side.inputs, before, fraction);
  std::array<float, 4> weights{};
  native::get_cubic_upsample_coefficients(weights.data(), fraction);
  for (int64_t tap = 0; tap < 4; ++tap)
    shares.push_back(
        {std::clamp<int64_t>(before - 1 + tap, 0, side.inputs - 1), output, weights[tap]});
}

// Antialiasing: the filter widens as the image shrinks, and stops at the edges.
void add_smooth(std::vector<Share>& shares, const Side& side, float scale, int64_t output,
                bool cubic) {
  const float width = std::max(scale, 1.0F);
  const float reach = cubic ? 2 * width : width;
  const auto center = static_cast<float>(scale * (static_cast<double>(output) + 0.5));
  const auto edge = [&](float position) {
    return std::clamp<int64_t>(std::llround(position), 0, side.inputs);
  };
  const size_t first = shares.size();
  float total = 0;
  for (int64_t input = edge(center - reach); input < edge(center + reach); ++input) {
    const float distance = std::abs((static_cast<float>(input) - center + 0.5F) / width);
    const float weight = !cubic         ? std::max(1 - distance, 0.0F)
                         : distance < 1 ? native::cubic_convolution1(distance, -0.5F)
                         : distance < 2 ? native::cubic_convolution2(distance, -0.5F)
                                        : 0;
    shares.push_back({input, output, weight});
    total += weight;
  }
  for (Share& share : std::span(shares).subspan(first)) share.weight /= total != 0 ? total : 1;
}

std::vector<Share> shares_of(Method method, const Side& side) {
  const auto scale = native::area_pixel_compute_scale<float>(side.inputs, side.outputs,
                                                             side.aligns_corners, side.scale);
  std::vector<Share> shares;
  for (int64_t output = 0; output < side.outputs; ++output) {
    if (method < Method::Linear) {
      shares.push_back({source_of(method, side, output), output, 1});
    } else if (side.inputs == side.outputs && (method != Method::Cubic || scale == 1)) {
      shares.push_back({output, output, 1});
    } else if (method == Method::Linear) {
      add_linear(shares, side, scale, output);
    } else if (method == Method::Cubic) {
      add_cubic(shares, side, scale, output);
    } else {
      add_smooth(shares, side, scale, output, method == Method::SmoothCubic);
    }
  }
  return shares;
}

// Each of `count` outputs, or inputs if it is `backward`, gets its shares as terms.
Axis listed(const std::vector<Share>& shares, int64_t count, int64_t stride, bool backward) {
  Axis axis{.runs = std::vector<shader::Run>(count), .second_step = 1};
  const auto run_of = [&](const Share& share) -> shader::Run& {
    return axis.runs[backward ? share.input : share.output];
  };
  for (const Share& share : shares) ++run_of(share).count;
  for (uint32_t first = 0; shader::Run& run : axis.runs) {
    run.second = run.count > 0 ? first : 0;
    first += std::exchange(run.count, 0);
  }
  axis.terms.resize(shares.size());
  for (const Share& share : shares) {
    shader::Run& run = run_of(share);
    axis.terms[run.second + run.count++] = {u32((backward ? share.output : share.input) * stride),
                                            share.weight};
  }
  return axis;
}

Tensor resample(Method method, const Tensor& from, c10::ArrayRef<Side> sides, bool backward) {
  const int64_t axes = std::ssize(sides);
  const bool copies = method < Method::Linear && !backward;
  Stencil stencil{copies ? shader::COPY : shader::SUM, as_volumes(from, axes)};
  c10::DimVector sizes;
  for (int64_t axis = 0; axis < 3; ++axis) {
    const Side side = axis < 3 - axes ? Side() : sides[axis - (3 - axes)];
    decline_if(std::min(side.inputs, side.outputs) < 1 ||
               !Window{side.inputs, side.outputs}.is_valid() ||
               stencil.x.size(2 + axis) != (backward ? side.outputs : side.inputs));
    sizes.push_back(backward ? side.inputs : side.outputs);
    const int64_t stride = stencil.x.stride(2 + axis);
    const std::vector<Share> shares = shares_of(axis < 3 - axes ? Method::Nearest : method, side);
    if (copies) {
      for (const Share& share : shares)
        stencil.axes[axis].runs.push_back({.offset = u32(share.input * stride), .count = 1});
    } else {
      stencil.axes[axis] = listed(shares, sizes.back(), stride, backward);
    }
  }
  Tensor to = empty_with_sides(from, IntArrayRef(sizes).slice(3 - axes));
  stencil.y = as_volumes(to, axes);
  launch_stencil(stencil);
  return to;
}

Tensor resize(Method method, const Tensor& from, IntArrayRef input_sizes, IntArrayRef outputs,
              bool aligns_corners, c10::ArrayRef<Scale> scales, bool backward) {
  decline_if(outputs.size() != scales.size() || input_sizes.size() != scales.size() + 2 ||
             from.dim() != std::ssize(input_sizes) ||
             from.sizes().slice(0, 2) != input_sizes.slice(0, 2));
  c10::SmallVector<Side, 3> sides;
  for (size_t i = 0; i < scales.size(); ++i)
    sides.push_back({input_sizes[2 + i], outputs[i], scales[i], aligns_corners});
  return resample(method, from, sides, backward);
}

template <Method How, class... Scales>
void add_resize(device::Kernels& m, const std::string& name) {
  if constexpr (How < Method::Linear) {
    m.add(
        name.c_str(), +[](const Tensor& x, IntArrayRef outputs, Scales... scales) {
          return resize(How, x, x.sizes(), outputs, false, {scales...}, false);
        });
    m.add((name + "_backward").c_str(),
          +[](const Tensor& upstream, IntArrayRef outputs, IntArrayRef sizes, Scales... scales) {
            return resize(How, upstream, sizes, outputs, false, {scales...}, true);
          });
  } else {
    m.add(
        name.c_str(), +[](const Tensor& x, IntArrayRef outputs, bool aligns, Scales... scales) {
          return resize(How, x, x.sizes(), outputs, aligns, {scales...}, false);
        });
    m.add((name + "_backward").c_str(), +[](const Tensor& upstream, IntArrayRef outputs,
                                            IntArrayRef sizes, bool aligns, Scales... scales) {
      return resize(How, upstream, sizes, outputs, aligns, {scales...}, true);
    });
  }
  m.derive(name.c_str(), {(name + ".out").c_str()});
}

// The padding is pairs, from the last dimension on. A negative one cuts.
std::vector<Side> padded_sides(Method method, const Tensor& x, IntArrayRef padding, int64_t axes) {
  decline_if(std::ssize(padding) != 2 * axes || x.dim() <= axes);
  std::vector<Side> sides;
  for (int64_t pair = axes - 1; pair >= 0; --pair) {
    const int64_t size = x.size(-1 - pair);
    const IntArrayRef own = padding.slice(2 * pair, 2);
    decline_if(std::ranges::max(own) >= (method == Method::Reflect ? size : INT32_MAX) ||
               std::ranges::min(own) <= INT32_MIN);
    sides.push_back({.inputs = size, .outputs = size + own[0] + own[1], .padding = own[0]});
  }
  return sides;
}

template <Method How, int Axes>
void add_padding(device::Kernels& m) {
  const std::string name =
      c10::str(How == Method::Reflect ? "reflection" : "replication", "_pad", Axes, "d");
  m.add(name.c_str(),
        +[](const Tensor& x, IntArrayRef padding) {
          return resample(How, x, padded_sides(How, x, padding, Axes), false);
        },
        {.any_dtype = true});
  m.add((name + "_backward").c_str(),
        +[](const Tensor& upstream, const Tensor& x, IntArrayRef padding) {
          return resample(How, upstream, padded_sides(How, x, padding, Axes), true);
        });
  m.derive(name.c_str(), {(name + ".out").c_str()});
}

}  // namespace

DEVICE_KERNELS(m) {
  add_resize<Method::Nearest, Scale>(m, "upsample_nearest1d");
  add_resize<Method::Nearest, Scale, Scale>(m, "upsample_nearest2d");
  add_resize<Method::Nearest, Scale, Scale, Scale>(m, "upsample_nearest3d");
  add_resize<Method::NearestExact, Scale>(m, "_upsample_nearest_exact1d");
  add_resize<Method::NearestExact, Scale, Scale>(m, "_upsample_nearest_exact2d");
  add_resize<Method::NearestExact, Scale, Scale, Scale>(m, "_upsample_nearest_exact3d");
  add_resize<Method::Linear, Scale>(m, "upsample_linear1d");
  add_resize<Method::Linear, Scale, Scale>(m, "upsample_bilinear2d");
  add_resize<Method::Linear, Scale, Scale, Scale>(m, "upsample_trilinear3d");
  add_resize<Method::Cubic, Scale, Scale>(m, "upsample_bicubic2d");
  add_resize<Method::SmoothLinear, Scale, Scale>(m, "_upsample_bilinear2d_aa");
  add_resize<Method::SmoothCubic, Scale, Scale>(m, "_upsample_bicubic2d_aa");
  add_padding<Method::Reflect, 1>(m);
  add_padding<Method::Reflect, 2>(m);
  add_padding<Method::Reflect, 3>(m);
  add_padding<Method::Replicate, 1>(m);
  add_padding<Method::Replicate, 2>(m);
  add_padding<Method::Replicate, 3>(m);
}

}  // namespace gpuops::ops::stencil
