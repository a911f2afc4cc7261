// How threads share the work of a generated kernel.
#pragma once

#include "ops/planning.h"
#include "shaders/generated/parameters.h"

namespace gpuops::ops::generated {

namespace shader = shaders::generated;
using Kernel = decltype(shader::generated({}));

struct Work {
  uint32_t form;
  int64_t lanes;
  int64_t held;  // values of each place that outlive a pass over a row
  int64_t items;
  int64_t places;

  bool has_rows() const { return form >= shader::LONG_ROWS; }
};

struct Plan {
  Kernel kernel;
  int64_t group_items;
};

// It depends on sizes alone, and so does the order of a sum.
inline Plan plan(const DeviceInfo& device, const Work& work) {
  const int64_t widest = std::bit_floor(std::min(device.max_threads, device.tuning.widest_group));
  const auto power_within = [&](int64_t wanted, int64_t most) -> int64_t {
    return std::bit_floor(u32(std::clamp<int64_t>(wanted, 1, std::min(most, widest))));
  };
  int64_t threads = std::min(tuned("generated.threads", 256), widest);
  int64_t sharers = 1;
  int64_t turns = 4;
  if (work.form == shader::POINTWISE) {
    turns = work.lanes < 4 ? 4 : 2;
  } else if (work.form == shader::COLUMNS) {
    const int64_t across = std::bit_ceil(u32(std::clamp<int64_t>(work.items / work.lanes, 1, 16)));
    sharers = power_within(work.places / 16, threads / across);
  } else {
    const bool is_held = work.form == shader::HELD_ROWS;
    const bool is_crowded = work.held > 2 || device.tuning.few_registers;
    const int64_t own = tuned("generated.places",
                              is_held && is_crowded ? 8 : std::max<int64_t>(16, 4 * work.lanes));
    sharers = power_within(work.places / own, is_held ? 512 : threads);
    threads = std::max(sharers, threads / 2);
    turns = is_held ? ceil_div(work.places, sharers * work.lanes) : turns;
  }
  const bool shuffles =
      sharers > 1 && device.features.full_subgroups && threads % device.subgroup_size == 0;
  Kernel kernel = shader::generated({.THREADS = threads,
                                     .LANES = work.lanes,
                                     .TURNS = turns,
                                     .SHARERS = sharers,
                                     .SHUFFLED = shuffles ? device.subgroup_size : 1});
  kernel.full_subgroups = shuffles;
  const int64_t own_items =
      (work.has_rows() ? 1 : work.lanes) * (work.form == shader::POINTWISE ? turns : 1);
  return {kernel, threads / sharers * own_items};
}

}  // namespace gpuops::ops::generated
