// The parts of kv_cache_update that its source files and cached_attention share.
#pragma once

#include "ops/checks.h"
#include "ops/int8/packed.h"
#include "shaders/kv_cache/blocks.h"

namespace gpuops::ops::kv_cache {

// Where the tokens go: `tensor` if it is defined, else consecutive slots from `start`.
struct Positions {
  Tensor tensor;
  int64_t start = 0;
  bool ring = false;
  // Int32 [sequence, page], if the caches are [block, slot, ...]. `tensor` has starts.
  Tensor block_table;
  // An op that both writes and reads reports a bad position once, in its own name.
  const char* fault = "kv_cache_update: input_pos {} does not fit a cache of {} positions";

  bool is_paged() const { return block_table.defined(); }
  // The slots that one sequence has in the cache.
  int64_t capacity(const Tensor& cache) const {
    if (!is_paged()) return cache.size(1);
    return cache.size(0) == 0 ? 0 : block_table.size(1) * cache.size(1);
  }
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

// Tracing must not look at an int position, or each new one would recompile.
template <bool kMeta>
Positions positions_from(const c10::SymInt& start, bool ring) {
  return {.start = kMeta ? 0 : start.expect_int(), .ring = ring};
}

template <bool kMeta>
Positions positions_from(const Tensor& tensor, bool ring) {
  return {.tensor = tensor, .ring = ring};
}

shaders::common::BlockTable bind_table(runtime::Launch& launch, const Tensor& block_table,
                                       int64_t blocks);

// What an op calls these arguments.
struct Names {
  const char* cache;
  const char* value;
  const char* scales;
};

using Named = std::pair<const char*, Tensor>;

// `scales` is undefined unless the cache is quantized.
void check_cache(const Checker& check, const Names& names, const Tensor& cache,
                 const Tensor& scales);
void check_value(const Checker& check, const Names& names, const Tensor& cache,
                 const Tensor& scales, const Tensor& value);
void check_batch(const Checker& check, const char* name, const Tensor& cache, const Tensor& tokens);
// That each cache and its scales can be written without changing another, or any of the `inputs`.
void check_memory(const Checker& check, at::TensorList caches, at::TensorList scales,
                  c10::ArrayRef<Named> inputs);

// Writes each value to its cache; with `scales`, as int8 codes. The arguments have been checked,
// except for CUDA positions.
class Update {
 public:
  Update(at::TensorList caches, at::TensorList values, at::TensorList scales, Positions positions);

  void run();
  // As part of a larger launch, for caches that it can address.
  void record(runtime::Launch& launch);

 private:
  struct Copy {
    Tensor cache;
    Tensor value;
  };

  Positions positions_;
  c10::Device device_;
  std::vector<std::pair<Tensor, int8::Packed>> to_quantize_;
  c10::SmallVector<Copy, 2> copies_;
  std::vector<Copy> left_for_torch_;
};

}  // namespace gpuops::ops::kv_cache
