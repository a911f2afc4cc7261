// What a graph joins to a product of a few rows. With these, a Llama layer is five dispatches.
#include "ops/linear_rows/linear.h"
#include "ops/meanings.h"

namespace gpuops::ops::linear_rows {
namespace {

using runtime::Joint;
using runtime::Surroundings;

uint64_t row_bytes(const Linear& linear, uint32_t items) {
  return items * item_bytes(linear.kernel.TYPE);
}

// Contiguous rows like those of a part.
Range rows_at(const Linear& linear, uint32_t part, Address address) {
  return {address, linear.p.m * row_bytes(linear, linear.extras.parts[part].n)};
}

// A part's results, if they are contiguous and of the operands' type.
std::optional<Range> results_of(const Linear& linear, uint32_t index) {
  const shader::Part& part = linear.extras.parts[index];
  const bool is_dense = part.result_column == 1 && (linear.p.m == 1 || part.result_row == part.n);
  if (!is_dense || linear.kernel.FLOAT_RESULT) return std::nullopt;
  return rows_at(linear, index, part.result);
}

bool has_no_epilogue(const Linear& linear) {
  return linear.kernel.EPILOGUE == shader::NOTHING && linear.kernel.INDEX_BYTES == 0;
}

std::optional<Linear> with_sibling(Linear first, Linear second, const Surroundings& /*around*/) {
  const auto input = [](const shader::Parameters& p) {
    return std::tuple(p.a, p.choices, p.m, p.k, p.a_row, p.line, p.experts, p.expert_rows, p.alpha);
  };
  const auto code = [](const Kernel& kernel) {
    return std::tuple(kernel.shader, kernel.specialization().constants);
  };
  if (input(first.p) != input(second.p) || code(first.kernel) != code(second.kernel) ||
      !has_no_epilogue(first) || first.kernel.SHARE_TYPE != ABSENT || second.parts > 1 ||
      first.parts == shader::MOST_PARTS) {
    return std::nullopt;
  }
  first.extras.parts[first.parts] = second.extras.parts[0];
  first.extras.adapters[first.parts++] = second.extras.adapters[0];
  return first;
}

std::optional<Linear> with_residual(Linear linear, Sum sum, const Surroundings& around) {
  const auto results = results_of(linear, 0);
  if (results == sum.b) std::swap(sum.a, sum.b);
  if (results != sum.a || linear.parts > 1 || !has_no_epilogue(linear) ||
      sum.type != linear.kernel.TYPE || around.first.may_write(sum.b) ||
      (sum.result != sum.a && around.first.may_touch(sum.result))) {
    return std::nullopt;
  }
  linear.kernel.EPILOGUE = shader::RESIDUAL;
  linear.extras.operands[0] = sum.b.first;
  linear.extras.outlets[0].finished = sum.result.first;
  return linear;
}

std::optional<Linear> with_gate(Linear linear, Gate gate, const Surroundings& around) {
  auto& parts = linear.extras.parts;
  auto& adapters = linear.extras.adapters;
  if (linear.parts > 2 || !has_no_epilogue(linear) || gate.type != linear.kernel.TYPE ||
      gate.rows != linear.p.m || around.first.may_touch(gate.result)) {
    return std::nullopt;
  }
  const bool twins = linear.parts == 2;
  if (twins && parts[1].result == gate.gate) {
    std::swap(parts[0], parts[1]);
    std::swap(adapters[0], adapters[1]);
  }
  const uint32_t n = twins ? gate.width : 2 * gate.width;
  for (uint32_t i = 0; i < linear.parts; ++i) {
    if (!results_of(linear, i) || parts[i].n != n || parts[i].first_row != parts[0].first_row)
      return std::nullopt;
  }
  const Address up = twins ? parts[1].result : parts[0].result + row_bytes(linear, gate.width);
  if (gate.gate != parts[0].result || gate.up != up ||
      (gate.rows > 1 && gate.row_bytes != row_bytes(linear, n))) {
    return std::nullopt;
  }
  linear.kernel.EPILOGUE = gate.gelu ? shader::GELU_GATE : shader::SILU_GATE;
  linear.kernel.TWINS = twins;
  linear.kernel.GAP = twins ? 1 : gate.width;
  linear.extras.outlets[0].finished = gate.result.first;
  return linear;
}

std::optional<Linear> with_rope(Linear linear, Rope rope, const Surroundings& around) {
  Kernel& kernel = linear.kernel;
  shader::Extras& extras = linear.extras;
  const auto angles =
      std::tuple(rope.cosines.first, rope.sines.first, rope.angle_row, rope.half, rope.angle_type);
  const bool has_others =
      kernel.EPILOGUE != shader::NOTHING &&
      (kernel.EPILOGUE != shader::ROPE ||
       angles != std::tuple(extras.operands[0], extras.operands[1], extras.angle_row,
                            u32(kernel.GAP), u32(kernel.ANGLE_TYPE)));
  if (has_others || rope.type != kernel.TYPE || around.first.may_touch(rope.result) ||
      around.first.may_write(rope.cosines) || around.first.may_write(rope.sines)) {
    return std::nullopt;
  }
  for (uint32_t i = 0; i < linear.parts; ++i) {
    shader::Outlet& outlet = extras.outlets[i];
    const uint32_t n = extras.parts[i].n;
    const bool has_heads =
        rope.angle_row == 0 ? n % (2 * rope.half) == 0 : n == 2 * rope.half * rope.row_heads;
    if (results_of(linear, i) != rope.x || !has_heads || outlet.finished != 0 ||
        outlet.slots.cache != 0)
      continue;
    kernel.EPILOGUE = shader::ROPE;
    std::tie(extras.operands[0], extras.operands[1], extras.angle_row, kernel.GAP,
             kernel.ANGLE_TYPE) = angles;
    outlet.finished = rope.result.first;
    return linear;
  }
  return std::nullopt;
}

std::optional<Linear> with_cache(Linear linear, CacheWrite write, const Surroundings& around) {
  Kernel& kernel = linear.kernel;
  const bool has_others = kernel.INDEX_BYTES != 0 &&
                          (kernel.INDEX_BYTES != write.index_bytes || kernel.RING != write.ring);
  if (has_others || (kernel.EPILOGUE != shader::NOTHING && kernel.EPILOGUE != shader::ROPE) ||
      write.rows != linear.p.m || !write.can_follow(kernel.TYPE, around.first)) {
    return std::nullopt;
  }
  for (uint32_t i = 0; i < linear.parts; ++i) {
    shader::Outlet& outlet = linear.extras.outlets[i];
    const auto values =
        outlet.finished != 0 ? rows_at(linear, i, outlet.finished) : results_of(linear, i);
    if (values != write.values || outlet.slots.cache != 0) continue;
    kernel.INDEX_BYTES = write.index_bytes;
    kernel.RING = write.ring;
    outlet.slots = write.slots;
    return linear;
  }
  return std::nullopt;
}

// Whether `rows` are its input, and nothing else of it.
bool takes_only_as_input(const Linear& linear, uint32_t type, Range rows) {
  const auto& [device, kernel, p, extras, parts] = linear;
  const uint32_t count = p.m / std::max<uint32_t>(kernel.CHOICES, 1);
  const auto is_inside = [&](Address address) { return !rows.avoids({address, 1}); };
  return type == kernel.TYPE && kernel.WHOLE_VECTORS && kernel.NORM_LANES == 0 &&
         kernel.SHARE_TYPE == ABSENT && (count == 1 || p.a_row == p.k) &&
         rows == Range{p.a, count * row_bytes(linear, p.k)} &&
         std::ranges::none_of(linear.operands(), is_inside);
}

bool can_rotate(const Linear& linear, uint32_t block) {
  const Kernel& kernel = linear.kernel;
  return kernel.shader == shader::linear_rows_int8.name && kernel.ROTATION == 0 &&
         linear.p.k % block == 0 && block <= kernel.SHUFFLED * shader::UNIT;
}

std::optional<Linear> after_rotation(Rotation rotation, Linear linear,
                                     const Surroundings& /*around*/) {
  if (!takes_only_as_input(linear, rotation.type, rotation.result) ||
      !can_rotate(linear, rotation.block))
    return std::nullopt;
  linear.kernel.ROTATION = rotation.block;
  linear.p.a = rotation.x.first;
  return linear;
}

std::optional<Linear> after_norm(Norm norm, Linear linear, const Surroundings& around) {
  Kernel& kernel = linear.kernel;
  if (!takes_only_as_input(linear, norm.type, norm.result) || norm.width != linear.p.k ||
      around.first.may_write(norm.x) ||
      (norm.rotation != 0 && !can_rotate(linear, norm.rotation))) {
    return std::nullopt;
  }
  if (norm.rotation != 0) kernel.ROTATION = norm.rotation;
  // With no rounding between the two, NVIDIA's compiler does not keep the separate kernels' bits.
  if (kernel.TYPE == FLOAT32 && kernel.ROTATION != 0) return std::nullopt;
  kernel.NORM_LANES = norm.lanes;
  kernel.NORM_SHUFFLED = norm.shuffled;
  kernel.NORM_HELD = norm.held;
  kernel.NORM_WEIGHT_TYPE = norm.weight_type;
  linear.p.a = norm.x.first;
  linear.p.norm_weight = norm.weight.first;
  linear.extras.epsilon = norm.epsilon;
  linear.extras.weight_offset = norm.weight_offset;
  return linear;
}

const std::array rules{runtime::FusionRule(with_sibling, Joint::Beside),
                       runtime::FusionRule(with_residual),
                       runtime::FusionRule(with_gate),
                       runtime::FusionRule(with_rope),
                       runtime::FusionRule(with_cache),
                       runtime::FusionRule(after_rotation, Joint::Repeats),
                       runtime::FusionRule(after_norm, Joint::Repeats)};

}  // namespace
}  // namespace gpuops::ops::linear_rows
