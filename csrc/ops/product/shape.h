// All that the matrix product's plans know of a product.
#pragma once

#include "ops/planning.h"
#include "shaders/product/parameters.h"

namespace gpuops::ops::product {

namespace shader = shaders::product;
using Kernel = vulkan::Kernel<shader::Parameters, shader::Constants>;

constexpr int64_t kFewRows = 8;
constexpr int64_t kFewPackedRows = 16;
constexpr int64_t kNarrowSide = 16;
constexpr int64_t kShortSide = 32;

// How a weight's format lays it out. See shaders/formats/formats.h.
struct Packing {
  uint32_t format = FLOATS;
  int64_t longest_run = 4;  // that its decoder takes
  int64_t group = 4;
  int64_t band = 1;
  int64_t integer_block = 0;  // if its levels fit a byte, the columns that share a scale

  int64_t run(int64_t most) const { return std::min({most, longest_run, group & -group}); }
};

struct Shape {
  uint32_t type;
  int64_t m;
  int64_t n;
  int64_t k;
  bool a_along_k = true;
  bool b_along_k = true;
  bool batched = false;  // as in attention, where n is a length too
  int64_t batches = 1;   // or groups
  uint32_t grouping = shader::UNGROUPED;
  Packing packing;  // of b
  bool may_quantize_a = false;
  bool of_pixels = false;  // the rows are an image's, and a small one must compile no pipeline
  bool windowed = false;
  int64_t tiles_beside = 0;  // of other products that run with it

  bool is_packed() const { return packing.format != FLOATS; }
  bool has_few_rows() const { return !is_packed() && !of_pixels && m <= kFewRows && a_along_k; }
  // As a batch of decoded tokens has, which takes as long as reading `b`.
  bool has_short_m() const {
    return !batched && !of_pixels && a_along_k && b_along_k && m <= kShortSide && !has_narrow_n();
  }
  bool has_narrow_n() const { return !batched && !is_packed() && n <= 2 * kNarrowSide; }
  bool has_narrow_m() const {
    return !batched && !a_along_k && m <= 2 * kNarrowSide && !has_narrow_n();
  }
  bool is_narrow() const { return has_narrow_n() || has_narrow_m(); }
  // Whether tiles of this width would waste a fifth of their columns, and half as wide ones not.
  bool wastes(int64_t width) const {
    return !batched && 5 * round_up(n, width / 2) <= 4 * round_up(n, width);
  }
};

inline bool has_quick_dots(const DeviceInfo& device) {
  return device.features.integer_dot && tuned("matmul.dots", device.quick_dot) != 0;
}

// From five rows on, matrix units are quicker, even though most of their rows are idle.
inline bool prefers_matrices(const DeviceInfo& device, const Shape& shape) {
  return shape.m > tuned("linear_rows.most", 4) && shape.has_short_m() &&
         !device.tuning.few_cores && !device.tuning.few_registers &&
         matrices_of(device, shape.type);
}

inline bool uses_rows(const Kernel& kernel) {
  return kernel.shader == shader::matmul_rows.name;
}

inline bool uses_matrices(const Kernel& kernel) {
  return kernel.shader == shader::matmul_khr.name;
}

inline bool uses_dots(const Kernel& kernel) {
  return kernel.shader == shader::matmul_dots.name;
}

}  // namespace gpuops::ops::product
