// Classes split across the ranks of a torch.distributed group.
#pragma once

#include <string>

#include "ops/common.h"

namespace gpuops::ops {

// Without a name there is no group, and one rank holds everything.
struct ProcessGroup {
  std::string name;
  int64_t rank = 0;
  int64_t size = 1;

  bool exists() const { return !name.empty(); }
  // Sums a contiguous tensor over the ranks, in place.
  void all_reduce(const Tensor& tensor) const;
};

struct ClassSlice {
  int64_t first;   // this rank's first class
  int64_t total;   // of all ranks
  int64_t widest;  // the most that any rank holds
};

// Every rank learns every count, so that a mismatch raises on all of them instead of hanging some.
ClassSlice exchange_class_counts(const char* op, const ProcessGroup& group, int64_t classes,
                                 const Tensor& target);

}  // namespace gpuops::ops
