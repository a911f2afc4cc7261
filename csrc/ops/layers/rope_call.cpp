#include "ops/layers/rope_call.h"

#include "ops/meanings.h"

namespace gpuops::ops {
namespace layers {
namespace {

using shaders::rope::Heads;

uint64_t head_bytes(const RopeCall& rope) {
  const auto& kernel = rope.call.kernel;
  return (2 * kernel.HALF + kernel.REST) * item_bytes(kernel.TYPE);
}

uint32_t count_heads(const RopeCall& rope) {
  const auto& sizes = rope.call.p.sizes;
  return sizes[0] * sizes[1] * sizes[2];
}

Range result_of(const RopeCall& rope) {
  return {rope.call.p.result, count_heads(rope) * head_bytes(rope)};
}

struct Spacing {
  uint32_t together = 1;  // consecutive heads that share a row
  uint64_t bytes = 0;     // between rows

  bool operator==(const Spacing&) const = default;
};

// If the rows are evenly spaced.
std::optional<Spacing> spacing_of(const RopeCall& rope, const Heads& heads) {
  Spacing spacing;
  uint64_t extent = 0;
  for (size_t d = 3; d-- > 0;) {
    const uint32_t size = rope.call.p.sizes[d];
    if (size == 1) continue;
    if (extent != 0 && heads.strides[d] != extent) return std::nullopt;
    if (extent == 0) spacing.bytes = heads.strides[d];
    if (spacing.bytes == 0) spacing.together *= size;
    extent = heads.strides[d] * size;
  }
  return spacing;
}

// If it is contiguous, and the call is a plain forward one.
std::optional<Range> input_of(const RopeCall& rope) {
  const auto& [kernel, p, groups] = rope.call;
  const bool is_dense =
      count_heads(rope) == 1 || spacing_of(rope, p.x) == Spacing{1, head_bytes(rope)};
  if (!is_dense || kernel.TRANSPOSED || kernel.NORMALIZES || kernel.INDEX_BYTES != 0 ||
      kernel.REST != 0)
    return std::nullopt;
  return Range{p.x.address, result_of(rope).bytes};
}

std::optional<RopeCall> after_norm(Norm norm, RopeCall rope, const runtime::Surroundings& around) {
  auto& [kernel, p, groups] = rope.call;
  const auto is_made = [&](const Heads& angles) {
    return around.first.may_write({angles.address, 1});
  };
  const uint64_t head_threads = head_bytes(rope) / 32;
  if (input_of(rope) != norm.result || norm.type != kernel.TYPE || norm.rotation != 0 ||
      norm.width != 2 * kernel.HALF || !kernel.WHOLE_VECTORS ||
      !std::has_single_bit(head_threads) || head_threads > rope.shuffled || is_made(p.cosines) ||
      is_made(p.sines) || around.first.may_touch(result_of(rope)) ||
      around.is_needed(norm.result)) {
    return std::nullopt;
  }
  kernel.NORMALIZES = true;
  kernel.NORM_WEIGHT_TYPE = norm.weight_type;
  kernel.full_subgroups = head_threads > 1;
  p.x.address = norm.x.first;
  rope.extras.norm_weight = norm.weight.first;
  rope.extras.epsilon = norm.epsilon;
  rope.extras.weight_offset = norm.weight_offset;
  return rope;
}

std::optional<RopeCall> with_cache(RopeCall rope, CacheWrite write,
                                   const runtime::Surroundings& around) {
  auto& kernel = rope.call.kernel;
  if (result_of(rope) != write.values || count_heads(rope) % write.rows != 0 ||
      kernel.INDEX_BYTES != 0 || !kernel.WHOLE_VECTORS ||
      !write.can_follow(kernel.TYPE, around.first)) {
    return std::nullopt;
  }
  kernel.INDEX_BYTES = write.index_bytes;
  kernel.RING = write.ring;
  rope.extras.slots = write.slots;
  rope.extras.row_heads = count_heads(rope) / write.rows;
  return rope;
}

const std::array rules{runtime::FusionRule(after_norm), runtime::FusionRule(with_cache)};

}  // namespace

RopeCall::Call RopeCall::lowered(runtime::Keep keep) const {
  Call extended = call;
  extended.p.extras = keep(std::as_bytes(std::span(&extras, 1)));
  return extended;
}

}  // namespace layers

std::optional<Rope> Rope::of(const std::any& meaning) {
  const auto* rope = std::any_cast<layers::RopeCall>(&meaning);
  if (rope == nullptr) return std::nullopt;
  const auto& [kernel, p, groups] = rope->call;
  const auto x = layers::input_of(*rope);
  const auto angles = layers::spacing_of(*rope, p.cosines);
  if (!x || !angles || angles != layers::spacing_of(*rope, p.sines)) return std::nullopt;
  const uint64_t angle_bytes = item_bytes(kernel.ANGLE_TYPE);
  const uint64_t extent = (layers::count_heads(*rope) / angles->together - 1) * angles->bytes +
                          2 * angle_bytes * kernel.HALF;
  if (extent > UINT32_MAX) return std::nullopt;
  return Rope{.type = kernel.TYPE,
              .angle_type = kernel.ANGLE_TYPE,
              .half = kernel.HALF,
              .row_heads = angles->together,
              .angle_row = static_cast<uint32_t>(angles->bytes / angle_bytes),
              .x = *x,
              .cosines = {p.cosines.address, extent},
              .sines = {p.sines.address, extent},
              .result = layers::result_of(*rope)};
}

}  // namespace gpuops::ops
