#include "ops/aten/stencil/window.h"

#include <algorithm>
#include <numeric>

#include "vulkan/arithmetic.h"

namespace gpuops::ops::stencil {
namespace {

constexpr int64_t kLongest = int64_t{1} << 28;

// The first of `count` steps from `start` that lies in [0, size), and how many do.
std::pair<int64_t, int64_t> steps_inside(int64_t start, int64_t step, int64_t count, int64_t size) {
  const int64_t first = ceil_div(std::max<int64_t>(-start, 0), step);
  const int64_t end = std::min(count, ceil_div(std::max<int64_t>(size - start, 0), step));
  return {first, std::max<int64_t>(end - first, 0)};
}

// Which of `others` the `index`th of `count` overlaps, when both divide one length.
std::pair<int64_t, int64_t> overlap(int64_t index, int64_t count, int64_t others) {
  const int64_t first = index * others / count;
  return {first, ceil_div((index + 1) * others, count) - first};
}

}  // namespace

bool Window::is_valid() const {
  return std::min({taps, stride, dilation}) >= 1 && padding >= 0 &&
         std::max({inputs, outputs, taps, stride, dilation, padding}) < kLongest &&
         std::max(span(), outputs * stride) < kLongest;
}

int64_t Window::count_outputs(bool rounds_up) const {
  const int64_t room = inputs + 2 * padding - span() + (rounds_up ? stride - 1 : 0);
  const int64_t count = room < 0 ? 0 : room / stride + 1;
  return rounds_up && (count - 1) * stride >= inputs + padding ? count - 1 : count;
}

int64_t Window::period() const {
  return stride / std::gcd(stride, dilation);
}

Links Window::of_outputs() const {
  Links links{.step = {.input = dilation, .tap = 1}};
  for (int64_t output = 0; output < outputs; ++output) {
    const int64_t start = adaptive ? 0 : output * stride - padding;
    const auto [tap, count] =
        adaptive ? overlap(output, outputs, inputs) : steps_inside(start, dilation, taps, inputs);
    links.runs.emplace_back(Link{start + tap * dilation, output, tap}, count);
  }
  return links;
}

Links Window::of_inputs() const {
  const int64_t common = stride / period();
  const int64_t apart = dilation / common;
  Links links{.step = {.output = apart, .tap = -period()}};
  // The tap that lies `common` past a multiple of the stride.
  int64_t unit = 0;
  while ((unit * apart - 1) % period() != 0) ++unit;
  for (int64_t input = 0; input < inputs; ++input) {
    if (adaptive) {
      const auto [output, count] = overlap(input, inputs, outputs);
      links.runs.emplace_back(Link{input, output}, count);
      continue;
    }
    const int64_t position = input + padding;
    const int64_t first_tap = position / common * unit % period();
    const bool is_met = position % common == 0 && first_tap < taps;
    const int64_t candidates = is_met ? ceil_div(taps - first_tap, period()) : 0;
    const int64_t last_tap = first_tap + (candidates - 1) * period();
    const int64_t start = (position - last_tap * dilation) / stride;
    const auto [skipped, count] = steps_inside(start, apart, candidates, outputs);
    links.runs.emplace_back(Link{input, start + skipped * apart, last_tap - skipped * period()},
                            count);
  }
  return links;
}

Links Window::of_taps() const {
  Links links{.step = {.input = stride, .output = 1}};
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t start = tap * dilation - padding;
    const auto [output, count] = steps_inside(start, stride, outputs, inputs);
    links.runs.emplace_back(Link{start + output * stride, output, tap}, count);
  }
  return links;
}

}  // namespace gpuops::ops::stencil
