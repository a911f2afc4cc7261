// The parts of cached_attention that its source files share.
#pragma once

#include "ops/kv_cache/op.h"
#include "ops/kv_cache/textures.h"

namespace gpuops::ops::attention {

// Positions beyond this could overflow in a ring.
constexpr int64_t kLastRingStart = int64_t{1} << 62;

struct Problem {
  Tensor query;
  std::array<Tensor, 2> caches;  // K and V
  std::array<Tensor, 2> scales;  // undefined unless the caches are int8
  kv_cache::Positions positions;
  Tensor first_pos;
  Tensor key_mask;
  int64_t window;  // at most the capacity
  double scale;
  double softcap;                                // 0 for none
  const kv_cache::Textures* textures = nullptr;  // hold the caches, which are then only shapes

  int64_t batch() const { return query.size(0); }
  int64_t tokens() const { return query.size(1); }
  int64_t capacity() const { return caches[0].size(1); }
  int64_t last_start() const { return positions.ring ? kLastRingStart : capacity() - tokens(); }
};

// What the host knows of the positions that a call reads.
struct KeyRange {
  runtime::Chunk slots;  // holds them all
  int64_t longest;       // at least the count of any one sequence
};

// Checks the problem, and completes it from the options. `fresh` are the keys and values to write
// first, or undefined.
Tensor solve(Problem problem, const std::array<Tensor, 2>& fresh, std::optional<double> scale,
             std::optional<int64_t> window, std::optional<double> softcap, bool shapes_only);

// Dispatches the kernels that fill the contiguous `result`. The arguments have been checked, except
// for CUDA positions.
void record(runtime::Launch& launch, const Problem& problem, KeyRange keys, const Tensor& result);

}  // namespace gpuops::ops::attention
