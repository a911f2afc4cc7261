// What ops tell a graph that a dispatch computes, for other ops' rules to join it with their own.
// See runtime/passes.h. The tensors are contiguous and aligned, and have one floating type.
#pragma once

#include "ops/planning.h"
#include "runtime/passes.h"

namespace gpuops::ops {

using runtime::Range;

struct Sum {
  uint32_t type;
  Range a;
  Range b;
  Range result;
};

// Of each block of elements, by shaders/common/hadamard.glsl.
struct Rotation {
  uint32_t type;
  uint32_t block;
  Range x;
  Range result;

  // Whether a kernel can do it that has just made `rows`, each with a team of so many threads.
  bool can_follow(uint32_t rows_type, Range rows, uint32_t width, uint32_t threads) const {
    const uint64_t team_items = uint64_t{threads} * 16 / item_bytes(type);
    return type == rows_type && x == rows && width % block == 0 && team_items % block == 0;
  }
};

// The allocator often gives a result the memory of an earlier kernel's input. In a joined kernel
// that is safe if each element stays with its thread.
inline bool avoids_or_equals(Range a, Range b) {
  return a == b || a.avoids(b);
}

// Their memory, if they follow each other.
inline std::optional<Range> range_of(const Rows& rows, uint64_t count, uint64_t row_bytes) {
  if (rows.run_length != UINT32_MAX || (count > 1 && rows.row_stride != row_bytes))
    return std::nullopt;
  return Range{rows.address, count * row_bytes};
}

}  // namespace gpuops::ops
