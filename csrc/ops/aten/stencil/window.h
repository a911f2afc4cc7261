// Windows along one axis, as in pooling and convolution.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace gpuops::ops::stencil {

// An input element that an output sees, and the tap that it lies under. Also strides for those.
struct Link {
  int64_t input = 0;
  int64_t output = 0;
  int64_t tap = 0;

  int64_t dot(const Link& strides) const {
    return input * strides.input + output * strides.output + tap * strides.tap;
  }
};

// For each output, input or tap, its first link and their number. The others follow by `step`.
struct Links {
  std::vector<std::pair<Link, int64_t>> runs;
  Link step;
};

// A tap lies at output * stride + tap * dilation - padding.
struct Window {
  int64_t inputs = 1;
  int64_t outputs = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;
  bool adaptive = false;  // the outputs share the inputs out instead, and there are no taps

  int64_t span() const { return dilation * (taps - 1) + 1; }
  // Whether the taps, stride, dilation and padding make sense, and kernels can count that far.
  bool is_valid() const;
  // Those that fit the padded inputs, or with `rounds_up` also one that starts before their end.
  int64_t count_outputs(bool rounds_up = false) const;
  // Taps this many apart meet the same inputs.
  int64_t period() const;

  Links of_outputs() const;
  Links of_inputs() const;
  Links of_taps() const;
};

// Depth, height and width. Fewer dimensions are the last ones.
using Windows = std::array<Window, 3>;

}  // namespace gpuops::ops::stencil
