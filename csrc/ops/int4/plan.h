// Chooses int4_linear's kernel for a few rows. See shaders/int4/int4_linear_rows.comp.
#pragma once

#include "ops/planning.h"
#include "shaders/int4/parameters.h"

namespace gpuops::ops::int4 {

namespace shader = shaders::int4;
using RowsKernel = vulkan::Kernel<shader::LinearParameters, shader::Constants>;

// With more rows, writing the weight out as floats for the matrix product costs less.
inline bool has_few_rows(int64_t rows) {
  return rows <= tuned("int4.few_rows", 16);
}

inline RowsKernel plan_rows(const DeviceInfo& device, uint32_t type, int64_t rows, int64_t features,
                            int64_t columns, int64_t group_size) {
  const vulkan::Tuning& tuning = device.tuning;
  const int64_t threads = tuned("int4.threads", tuning.few_cores ? 32 : 128);
  const int64_t tile_rows = tuned("int4.rows", rows == 1 ? 1 : 4);
  // A step is unrolled, and holds its loads in registers.
  const bool short_steps = tile_rows > 1 && (tuning.few_registers || tuning.slow_compiler);
  const int64_t step_words = short_steps ? 1 : group_size % 32 == 0 ? 4 : 2;
  const int64_t steps = ceil_div(columns, step_words * shader::WORD_CODES);
  // A lane takes two steps of a long row, or of one of very many.
  const int64_t busy_lanes = steps > threads / 2 || features >= 32768 ? steps / 2 : steps;
  const int64_t lanes =
      tuned("int4.lanes", std::clamp<int64_t>(std::bit_floor(u32(busy_lanes)), 4, threads));
  const bool shuffles = device.features.full_subgroups && threads % device.subgroup_size == 0;
  RowsKernel kernel = shader::int4_linear_rows(
      {.THREADS = threads,
       .TYPE = type,
       .ROWS = tile_rows,
       .FEATURES = tuned("int4.features", tuning.few_registers ? 2 : 4),
       .LANES = lanes,
       .STEP_WORDS = step_words,
       .GROUP_WORDS = group_size / shader::WORD_CODES,
       .SHUFFLED = shuffles ? std::min(u32(lanes), device.subgroup_size) : 1});
  kernel.full_subgroups = shuffles;
  return kernel;
}

}  // namespace gpuops::ops::int4
