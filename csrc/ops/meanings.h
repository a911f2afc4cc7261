// What ops tell a graph that a dispatch computes, for other ops' rules to join it with their own.
// See runtime/passes.h. The tensors are contiguous and aligned, and have one floating type.
#pragma once

#include "ops/planning.h"
#include "runtime/passes.h"
#include "shaders/kv_cache/slots.h"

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

// An RMS norm without a bias, and then perhaps a Rotation.
struct Norm {
  uint32_t type;
  uint32_t weight_type;
  uint32_t width;
  Range x;
  Range weight;
  Range result;
  float epsilon;
  float weight_offset;
  uint32_t rotation;
  // The order of its sum. See shaders/norm/parameters.h.
  uint32_t lanes;
  uint32_t shuffled;
  uint32_t held;

  static std::optional<Norm> of(const std::any& meaning);
};

// activation(gate) * up, whose rows may lie apart.
struct Gate {
  uint32_t type;
  bool gelu;
  uint32_t rows;
  uint32_t width;
  uint64_t row_bytes;
  Address gate;
  Address up;
  Range result;

  static std::optional<Gate> of(const std::any& meaning);
};

// Of whole heads. Every `row_heads` of them share a row of the angles.
struct Rope {
  uint32_t type;
  uint32_t angle_type;
  uint32_t half;
  uint32_t row_heads;
  uint32_t angle_row;  // in elements; 0 if there is one for all
  Range x;
  Range cosines;
  Range sines;
  Range result;

  static std::optional<Rope> of(const std::any& meaning);
};

// Of one token for each of `rows` sequences, in vectors.
struct CacheWrite {
  int64_t item_size;
  uint32_t rows;
  uint32_t index_bytes;
  bool ring;
  Range values;
  Range cache;
  Range positions;
  Slots slots;

  bool can_follow(uint32_t type, const runtime::Footprint& maker) const {
    return item_size == item_bytes(type) && !maker.may_touch(cache) && !maker.may_write(positions);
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
