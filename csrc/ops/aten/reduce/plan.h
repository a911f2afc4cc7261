// Shares a reduction among threads. See shaders/reduce/reduce.comp.
#pragma once

#include "ops/planning.h"
#include "shaders/reduce/parameters.h"

namespace gpuops::ops::reduce {

namespace shader = shaders::reduce;

struct Work {
  bool along;
  int64_t columns;  // the results, or their runs
  int64_t loads;    // for each of those
};

struct Plan {
  uint32_t threads;
  uint32_t lanes;
  int64_t groups;  // for each split
  int64_t splits;
};

// Enough to fill a large GPU twice.
constexpr int64_t kWantedThreads = int64_t{1} << 19;
// More would add up rounding errors, and could pass lavapipe's limit on loops.
constexpr int64_t kMostLoads = 1024;

inline Plan plan(const DeviceInfo& device, const Work& work) {
  const uint32_t threads = workgroup_size(device, 256, device.tuning.widest_group);
  const int64_t wanted = device.tuning.few_cores ? 1 : kWantedThreads;
  // Threads that share a result: each should have a few batches of loads, or one if the GPU would
  // otherwise idle.
  const int64_t to_fill = std::min(ceil_div(wanted, work.columns), ceil_div(work.loads, 4));
  const int64_t at_ease = work.along ? ceil_div(work.loads, 16) : 1;
  const int64_t sharing = std::max({to_fill, ceil_div(work.loads, kMostLoads), int64_t{1}});

  // Neighbouring threads should cover whole cache lines.
  const int64_t least = work.along ? std::min<int64_t>(8, work.loads) : 1;
  const int64_t most =
      work.along ? threads : threads / std::bit_ceil(u32(std::min<int64_t>(work.columns, 32)));
  const uint32_t lanes = std::bit_ceil(u32(std::min(std::max({sharing, at_ease, least}), most)));
  // A second dispatch costs as much as a few dozen loads.
  const int64_t splits =
      work.loads <= 32 * int64_t{lanes}
          ? 1
          : std::min(ceil_div(sharing, lanes), ceil_div(work.loads, 8 * int64_t{lanes}));
  return {threads, lanes, ceil_div(work.columns, threads / lanes), splits};
}

}  // namespace gpuops::ops::reduce
