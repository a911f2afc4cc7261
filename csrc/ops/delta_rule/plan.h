// Chooses the gated delta rule's kernels. See shaders/delta_rule/delta_rule.glsl.
#pragma once

#include "ops/planning.h"
#include "shaders/delta_rule/parameters.h"

namespace gpuops::ops::delta_rule {

namespace shader = shaders::delta_rule;
using Kernel = vulkan::Kernel<shader::Parameters, shader::Constants>;

struct Shape {
  shader::Constants constants;  // the types and sizes
  int64_t heads;
  int64_t v_heads;
  int64_t sequences;
  int64_t tokens;

  int64_t chunks() const { return ceil_div(tokens, shader::CHUNK); }
};

struct Work {
  Kernel kernel;
  int64_t groups;
};

inline Kernel with_teams(Kernel kernel, uint32_t pass, int64_t teams, int64_t lanes) {
  kernel.PASS = pass;
  kernel.THREADS = teams * lanes;
  kernel.LANES = lanes;
  kernel.full_subgroups = lanes > 1;
  return kernel;
}

// At least so many that sixteen teams are whole subgroups.
inline int64_t team_lanes(const DeviceInfo& device, int64_t wanted) {
  const int64_t subgroup = device.features.full_subgroups ? device.subgroup_size : 1;
  return std::clamp<int64_t>(std::bit_ceil(u32(wanted)), ceil_div(subgroup, 16), subgroup);
}

inline Work plan_sweep(const DeviceInfo& device, const Shape& shape, uint32_t pass) {
  const bool by_rows = pass >= shader::READ_GRADIENTS;
  const int64_t k_dim = shape.constants.K_DIM;
  const int64_t v_dim = shape.constants.V_DIM;
  const auto [length, all_lines] = by_rows ? std::pair(v_dim, k_dim) : std::pair(k_dim, v_dim);
  const bool crowded = device.tuning.few_registers || device.subgroup_size > 32;
  const int64_t needed = ceil_div(length, tuned("delta_rule.items", crowded ? 8 : 16));
  const int64_t lanes = team_lanes(device, std::max<int64_t>(needed, crowded ? 8 : 1));
  const int64_t items = round_up(length, 4 * lanes) / lanes;
  // More lines spare shared memory, as far as they fit the registers.
  const int64_t room = device.tuning.few_registers ? 16 : 32;
  const int64_t lines = tuned(by_rows ? "delta_rule.rows" : "delta_rule.columns",
                              std::clamp<int64_t>(room / items, 1, 2));
  const auto shared_bytes = [&](int64_t teams) {
    return teams * ((by_rows ? 3 : 2) * lanes * items * 4 + teams * lines * 16 + 8);
  };
  const int64_t fewest = lanes > 1 ? device.subgroup_size / lanes : 1;
  int64_t teams = tuned("delta_rule.teams", 16);
  while (teams > fewest &&
         (shared_bytes(teams) > device.max_shared_bytes || teams * lanes > device.max_threads)) {
    teams /= 2;
  }
  Kernel kernel = with_teams(shader::delta_rule_sweep(shape.constants), pass, teams, lanes);
  kernel.LINES = lines;
  kernel.FEW_REGISTERS = device.tuning.few_registers;
  return {kernel, shape.sequences * shape.v_heads * (by_rows ? shape.chunks() : 1) *
                      ceil_div(round_up(all_lines, 4), teams * lines)};
}

inline Work plan_gradients(const DeviceInfo& device, const Shape& shape, uint32_t pass) {
  const int64_t lanes = team_lanes(device, 8);
  const int64_t teams = 16;
  return {with_teams(shader::delta_rule_gradients(shape.constants), pass, teams, lanes),
          shape.sequences * (pass == shader::OF_VALUE_HEADS
                                 ? shape.v_heads * shape.chunks()
                                 : ceil_div(shape.tokens * shape.heads, teams))};
}

}  // namespace gpuops::ops::delta_rule
