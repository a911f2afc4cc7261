#include "ops/loss/process_group.h"

#include <ATen/ops/zeros.h>

#include "ops/memory/op.h"
#include "ops/registration.h"

namespace gpuops::ops {

// Through the dispatcher, so that the library loads with a torch that has no distributed support.
void ProcessGroup::all_reduce(const Tensor& tensor) const {
  if (!exists() || tensor.numel() == 0) return;
  call_with_defaults(find_op("_c10d_functional::all_reduce_"), {tensor, "sum", name});
  call_with_defaults(find_op("_c10d_functional::wait_tensor"), {tensor});
}

ClassSlice exchange_class_counts(const char* op, const ProcessGroup& group, int64_t classes,
                                 const Tensor& target) {
  if (!group.exists()) return {.first = 0, .total = classes, .widest = classes};
  TORCH_CHECK(group.rank >= 0 && group.rank < group.size, op,
              ": expected this process to be a member of process_group");
  const Tensor counts = at::zeros({group.size, 2}, target.options().dtype(at::kLong));
  counts[group.rank][0].fill_(classes);
  counts[group.rank][1].fill_(target.numel());
  group.all_reduce(counts);

  const std::vector<int64_t> known = read_indices(counts);
  ClassSlice slice{};
  for (int64_t rank = 0; rank < group.size; ++rank) {
    const int64_t held = known[2 * rank];
    TORCH_CHECK(held > 0, op, ": expected each rank to hold at least one class, got none on rank ",
                rank);
    TORCH_CHECK(known[2 * rank + 1] == known[1], op,
                ": expected the same rows on every rank of process_group, got ", known[1],
                " on rank 0 and ", known[2 * rank + 1], " on rank ", rank);
    if (rank == group.rank) slice.first = slice.total;
    slice.total += held;
    slice.widest = std::max(slice.widest, held);
  }
  return slice;
}

}  // namespace gpuops::ops
