// A contiguous tensor as lines along one of its dimensions, for sorts and scans.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/accumulate.h>

namespace gpuops::ops {

struct Lines {
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;

  int64_t count() const { return outer * inner; }
};

// `dim` is not negative. A tensor with no dimensions is one line.
inline Lines lines_along(c10::IntArrayRef sizes, int64_t dim) {
  if (sizes.empty()) return {};
  return {.outer = c10::multiply_integers(sizes.slice(0, dim)),
          .length = sizes[dim],
          .inner = c10::multiply_integers(sizes.slice(dim + 1))};
}

}  // namespace gpuops::ops
