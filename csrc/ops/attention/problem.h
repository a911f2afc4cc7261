// Attention as its kernels see it, for training, prompts and decoding.
#pragma once

#include "ops/attention/plan.h"
#include "ops/kv_cache/op.h"
#include "ops/kv_cache/textures.h"

namespace gpuops::ops::attention {

constexpr int64_t kLargestHead = 512;
// Positions beyond this could overflow in a ring.
constexpr int64_t kLastRingStart = int64_t{1} << 62;

// Tensors are [sequence, head, position, item], or for a cache [sequence, position, head, item].
struct Problem {
  Tensor query;
  std::array<Tensor, 2> keys;  // and values
  // Undefined, or additive and broadcastable to the scores. For a cache, bool [sequence, position].
  Tensor mask;
  double scale;
  double dropout;
  bool causal;
  Tensor sinks;  // undefined, or [query head]
  bool cached;
  // The rest is only for a cache.
  std::array<Tensor, 2> scales;  // undefined unless it is int8
  kv_cache::Positions positions;
  Tensor first_pos;
  int64_t window;                                // at most the capacity
  double softcap;                                // 0 for none
  const kv_cache::Textures* textures = nullptr;  // hold the keys, which are then only shapes

  int64_t batch() const { return query.size(0); }
  int64_t tokens() const { return query.size(cached ? 1 : 2); }
  int64_t capacity() const { return cached ? positions.capacity(keys[0]) : keys[0].size(2); }
  int64_t last_start() const { return positions.ring ? kLastRingStart : capacity() - tokens(); }
};

// What the host knows of the positions that a call reads from a cache.
struct KeyRange {
  runtime::Chunk slots;  // holds them all
  int64_t longest;       // at least the count of any one sequence
};

// What the forward pass writes, and the backward pass reads.
struct Attended {
  Tensor result;
  Tensor log_sum_exp;
  Tensor seed;  // these two only with dropout
  Tensor offset;
};

struct Gradients {
  Tensor query;
  Tensor key;  // both may be undefined
  Tensor value;
  Tensor statistics;  // float32 [sequence, query head, query, 4]; column 3 sums to the sinks'
  // If defined, zeroed float32 of the scores' shape. It gets their gradient, which is still to be
  // multiplied by column 2 of the statistics.
  Tensor scores;
};

// op.cpp
void check_sinks(const Checker& check, const Tensor& sinks, const c10::SymInt& heads);
// Checks a cache's problem, and completes it from the options. `fresh` are the keys and
// values to write first, or undefined.
Tensor solve(Problem problem, const std::array<Tensor, 2>& fresh, std::optional<double> scale,
             std::optional<int64_t> window, std::optional<double> softcap, bool shapes_only);

// kernels.cpp: the arguments have been checked, except for positions on a GPU, and none is empty.

// The tiled kernel, unless the call decodes. It comes before the launch, as it may run the tuner.
std::optional<Kernel> choose_for_prompt(const Problem& problem, KeyRange keys,
                                        const Tensor& result);
void record_cached(runtime::Launch& launch, const Problem& problem, KeyRange keys,
                   const Tensor& result, const std::optional<Kernel>& tiled, int repeats = 1);
void launch_forward(const Problem& problem, const Attended& attended);
void launch_backward(const Problem& problem, const Attended& attended, const Tensor& grad_result,
                     const Gradients& gradients);

}  // namespace gpuops::ops::attention
