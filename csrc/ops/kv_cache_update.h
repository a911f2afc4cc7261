// The parts of kv_cache_update that its source files share.
#pragma once

#include "ops/common.h"

namespace gpuops::ops::kv_cache {

// Where the tokens go: `tensor` if it is defined, else consecutive slots from `start`.
struct Positions {
  Tensor tensor;
  int64_t start = 0;
  bool ring = false;

  bool per_token() const { return tensor.defined() && tensor.dim() == 2; }
  // How many slots must be free from each position on.
  int64_t run_length(int64_t tokens) const { return per_token() ? 1 : tokens; }
  bool fits(int64_t position, int64_t tokens, int64_t capacity) const {
    return ring || (position >= 0 && position <= capacity - run_length(tokens));
  }
};

inline int64_t wrap(int64_t position, int64_t capacity) {
  const int64_t remainder = position % capacity;
  return remainder < 0 ? remainder + capacity : remainder;
}

// Writes each value to its cache. The arguments have been checked, except for CUDA positions.
void launch_update(at::TensorList caches, at::TensorList values, const Positions& positions);

}  // namespace gpuops::ops::kv_cache
