// Max and average pooling, with sliding or adaptive windows.
#include <ATen/ops/empty_like.h>

#include "device/registration.h"
#include "ops/aten/stencil/stencil.h"

namespace gpuops::ops::stencil {
namespace {

using at::IntArrayRef;
using device::decline_if;
using Pair = std::tuple<Tensor, Tensor>;

// What an average divides by.
struct Divisor {
  bool counts_padding = false;
  std::optional<int64_t> given;
};

class Pool {
 public:
  Pool(const Tensor& x, int64_t axes, IntArrayRef taps, IntArrayRef strides, IntArrayRef padding,
       IntArrayRef dilations, bool rounds_up)
      : x_(x),
        axes_(axes),
        windows_(windows_of(volumes(x), axes, taps, strides.empty() ? taps : strides, dilations,
                            padding)) {
    for (Window& window : windows_) {
      decline_if(window.padding > window.taps / 2);
      window.outputs = window.count_outputs(rounds_up);
    }
  }

  Pool(const Tensor& x, int64_t axes, IntArrayRef outputs)
      : x_(x), axes_(axes), windows_(windows_of(volumes(x), axes, 1, 1, 1, 0)) {
    decline_if(std::ssize(outputs) != axes);
    for (int64_t axis = 0; axis < 3; ++axis) {
      windows_[axis].outputs = value_along(outputs, axes, axis, 1);
      windows_[axis].adaptive = true;
    }
  }

  Pair largest() const {
    const Tensor y = empty_with_sides(x_, outputs_of(windows_, axes_));
    const Tensor indices = at::empty_like(y, at::kLong);
    Stencil stencil{shader::LARGEST, volumes(x_), volumes(y), volumes(indices)};
    for (int64_t axis = 2, places = 1; axis >= 0; places *= windows_[axis--].inputs) {
      stencil.axes[axis] = axis_of(windows_[axis].of_outputs(),
                                   {.input = stencil.x.stride(2 + axis)}, {.input = places});
    }
    launch_stencil(stencil);
    return {y, indices};
  }

  Tensor gradient_of_largest(const Tensor& upstream, const Tensor& indices) const {
    decline_if(indices.dtype() != at::kLong || indices.sizes() != upstream.sizes());
    const Tensor of_x = empty_gradient(upstream);
    Stencil stencil{shader::MATCHED, volumes(upstream), volumes(of_x), volumes(indices)};
    for (int64_t axis = 0; axis < 3; ++axis) {
      stencil.axes[axis] =
          axis_of(windows_[axis].of_inputs(), {.output = stencil.x.stride(2 + axis)},
                  {.output = stencil.other.stride(2 + axis)});
    }
    launch_stencil(stencil);
    return of_x;
  }

  Tensor average(Divisor divisor) const {
    Tensor y = empty_with_sides(x_, outputs_of(windows_, axes_));
    launch_shares(x_, y, divisor, false);
    return y;
  }

  Tensor gradient_of_average(const Tensor& upstream, Divisor divisor) const {
    Tensor of_x = empty_gradient(upstream);
    launch_shares(upstream, of_x, divisor, true);
    return of_x;
  }

 private:
  Tensor volumes(const Tensor& tensor) const { return as_volumes(tensor, axes_); }

  Tensor empty_gradient(const Tensor& upstream) const {
    const int64_t leading = x_.dim() - axes_;
    decline_if(upstream.dtype() != x_.dtype() || upstream.dim() != x_.dim() ||
               upstream.sizes().slice(0, leading) != x_.sizes().slice(0, leading) ||
               upstream.sizes().slice(leading) != IntArrayRef(outputs_of(windows_, axes_)));
    return empty_with_sides(x_, x_.sizes().slice(leading));
  }

  void launch_shares(const Tensor& from, const Tensor& to, Divisor divisor, bool backward) const {
    decline_if(divisor.given == 0);
    Stencil stencil{shader::SUM, volumes(from), volumes(to)};
    for (int64_t axis = 0; axis < 3; ++axis) {
      const Window& window = windows_[axis];
      const Links links = window.of_outputs();
      const int64_t stride = stencil.x.stride(2 + axis);
      Axis& own = stencil.axes[axis];
      own = backward ? axis_of(window.of_inputs(), {.output = stride}, {.output = 1})
                     : axis_of(links, {.input = stride}, {.output = 1});
      for (const auto& [link, count] : links.runs) {
        const int64_t left = window.inputs + 2 * window.padding - link.output * window.stride;
        const int64_t shares = divisor.given            ? (axis == 0 ? *divisor.given : 1)
                               : divisor.counts_padding ? std::min(window.taps, left)
                                                        : count;
        own.terms.push_back({.weight = 1 / static_cast<float>(shares)});
      }
    }
    launch_stencil(stencil);
  }

  Tensor x_;
  int64_t axes_;
  Windows windows_;
};

template <int Axes>
struct Pooling {
  static Pair largest(const Tensor& x, IntArrayRef taps, IntArrayRef strides, IntArrayRef padding,
                      IntArrayRef dilations, bool rounds_up) {
    return Pool(x, Axes, taps, strides, padding, dilations, rounds_up).largest();
  }

  static Tensor largest_backward(const Tensor& upstream, const Tensor& x, IntArrayRef taps,
                                 IntArrayRef strides, IntArrayRef padding, IntArrayRef dilations,
                                 bool rounds_up, const Tensor& indices) {
    return Pool(x, Axes, taps, strides, padding, dilations, rounds_up)
        .gradient_of_largest(upstream, indices);
  }

  static Tensor average(const Tensor& x, IntArrayRef taps, IntArrayRef strides, IntArrayRef padding,
                        bool rounds_up, bool counts_padding, std::optional<int64_t> divisor) {
    return Pool(x, Axes, taps, strides, padding, 1, rounds_up).average({counts_padding, divisor});
  }

  static Tensor average_backward(const Tensor& upstream, const Tensor& x, IntArrayRef taps,
                                 IntArrayRef strides, IntArrayRef padding, bool rounds_up,
                                 bool counts_padding, std::optional<int64_t> divisor) {
    return Pool(x, Axes, taps, strides, padding, 1, rounds_up)
        .gradient_of_average(upstream, {counts_padding, divisor});
  }

  static Pair adaptive_largest(const Tensor& x, IntArrayRef outputs) {
    return Pool(x, Axes, outputs).largest();
  }

  static Tensor adaptive_largest_backward(const Tensor& upstream, const Tensor& x,
                                          const Tensor& indices) {
    return adapted_to(upstream, x).gradient_of_largest(upstream, indices);
  }

  static Tensor adaptive_average(const Tensor& x, IntArrayRef outputs) {
    return Pool(x, Axes, outputs).average({});
  }

  static Tensor adaptive_average_backward(const Tensor& upstream, const Tensor& x) {
    return adapted_to(upstream, x).gradient_of_average(upstream, {});
  }

  static Pool adapted_to(const Tensor& upstream, const Tensor& x) {
    return {x, Axes, as_volumes(upstream, Axes).sizes().slice(5 - Axes)};
  }

  static void add_to(device::Kernels& m) {
    const auto add = [&](const char* prefix, const char* suffix, auto forward, auto backward) {
      const std::string name = c10::str(prefix, Axes, "d", suffix);
      m.add(name.c_str(), forward);
      m.add((name + "_backward").c_str(), backward);
      m.derive(name.c_str(), {(name + ".out").c_str()});
    };
    add("max_pool", "_with_indices", &largest, &largest_backward);
    add("avg_pool", "", &average, &average_backward);
    add("adaptive_max_pool", "", &adaptive_largest, &adaptive_largest_backward);
    add("_adaptive_avg_pool", "", &adaptive_average, &adaptive_average_backward);
  }
};

}  // namespace

DEVICE_KERNELS(m) {
  Pooling<2>::add_to(m);
  Pooling<3>::add_to(m);
}

}  // namespace gpuops::ops::stencil
