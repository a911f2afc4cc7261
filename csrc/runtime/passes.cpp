#include "runtime/fusion.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "shaders/elementwise/parameters.h"
#include "shaders/int8/rotate_rows.comp"
#include "shaders/layers/gated_activation.comp"
#include "shaders/norm/rms_norm.h"
#include "vulkan/settings.h"

namespace gpuops::runtime {
namespace {

using namespace shaders::common;
using vulkan::Dispatch;

// A dispatch, with its constants and parameters under their names again.
template <class Parameters, class Constants>
struct Call {
  vulkan::Kernel<Parameters, Constants> kernel;
  Parameters p;
  int64_t groups;

  Dispatch dispatch() const {
    const auto push = std::as_bytes(std::span(&p, 1));
    return {kernel.specialization(), {push.begin(), push.end()}, groups, false};
  }
};

template <class Parameters, class Constants>
std::optional<Call<Parameters, Constants>> call_of(vulkan::Shader<Parameters, Constants> shader,
                                                   const Dispatch& dispatch) {
  if (dispatch.kernel.shader != shader.name) return std::nullopt;
  Call<Parameters, Constants> call{shader.kernel_of(dispatch.kernel), {}, dispatch.groups};
  std::memcpy(&call.p, dispatch.push.data(), sizeof call.p);
  return call;
}

uint64_t item_bytes(uint32_t type) {
  return type == FLOAT32 ? 4 : 2;
}

struct Range {
  Address first;
  uint64_t bytes;

  bool avoids(Range other) const {
    return first + bytes <= other.first || other.first + other.bytes <= first;
  }
  // The allocator often gives a result the memory of an earlier kernel's input. That is safe if
  // each element stays with its thread.
  bool avoids_or_equals(Range other) const { return first == other.first || avoids(other); }
};

std::optional<Range> contiguous(const Rows& rows, uint64_t count, uint64_t row_bytes) {
  if (rows.run_length != UINT32_MAX || (count > 1 && rows.row_stride != row_bytes))
    return std::nullopt;
  return Range{rows.address, count * row_bytes};
}

using Norm = Call<shaders::rms_norm::Parameters, shaders::rms_norm::Constants>;

// Its input, if it is a forward call that holds its rows in registers.
std::optional<Range> input_of(const Norm& norm) {
  if (norm.kernel.BACKWARD || !norm.kernel.WHOLE_VECTORS || norm.kernel.SLICES != 1)
    return std::nullopt;
  return contiguous(norm.p.x, norm.p.rows, norm.p.width * item_bytes(norm.kernel.TYPE));
}

Range weight_of(const Norm& norm) {
  return {norm.p.weight, norm.p.width * item_bytes(norm.kernel.WEIGHT_TYPE)};
}

bool is_plain_sum(
    const Call<shaders::elementwise::Parameters, shaders::elementwise::Constants>& map,
    uint32_t type, Range result) {
  using namespace shaders::elementwise;
  const auto& [kernel, p, groups] = map;
  const auto is_dense = [&](size_t i) { return map.p.strides[i * MAX_DIMS] == item_bytes(type); };
  return kernel.OP == ADD && kernel.TYPE == type && kernel.TYPE_A == type &&
         kernel.TYPE_B == type && kernel.TYPE_C == SCALAR &&
         p.addresses[3] == std::bit_cast<uint32_t>(1.0F) && p.dims == 1 && is_dense(0) &&
         is_dense(1) && is_dense(2) && p.threads == p.vectors && p.addresses[0] == result.first &&
         uint64_t{p.vectors} * 16 == result.bytes;
}

std::optional<Dispatch> sum_and_norm(const Dispatch& first, const Dispatch& second) {
  const auto map = call_of(shaders::elementwise::map_reals, first);
  auto norm = call_of(shaders::rms_norm::rms_norm, second);
  const auto sum = map && norm ? input_of(*norm) : std::nullopt;
  if (!map || !norm || !sum || !is_plain_sum(*map, norm->kernel.TYPE, *sum)) return std::nullopt;
  const Range a{map->p.addresses[1], sum->bytes};
  const Range b{map->p.addresses[2], sum->bytes};
  const Range result{norm->p.result, sum->bytes};
  if (!result.avoids_or_equals(a) || !result.avoids_or_equals(b) || !sum->avoids(weight_of(*norm)))
    return std::nullopt;
  norm->kernel.ADDS = true;
  norm->p.parts = sum->first;
  norm->p.upstream = norm->p.x;
  norm->p.x.address = a.first;
  norm->p.upstream.address = b.first;
  return norm->dispatch();
}

// The block and the result of a rotation, if `rows` holds whole blocks and is all that it reads.
// Each row starts with a team of `lanes` threads.
std::optional<std::pair<uint32_t, Range>> rotation_of(const Dispatch& dispatch, uint32_t type,
                                                      Range rows, uint32_t width, uint32_t lanes) {
  const auto call = call_of(shaders::rotation::rotate_rows, dispatch);
  if (!call || call->kernel.TYPE != type || call->p.x != rows.first ||
      call->p.count * item_bytes(type) != rows.bytes || width % call->kernel.ROTATION != 0 ||
      uint64_t{lanes} * 16 / item_bytes(type) % call->kernel.ROTATION != 0) {
    return std::nullopt;
  }
  return std::pair(uint32_t{call->kernel.ROTATION}, Range{call->p.result, rows.bytes});
}

std::optional<Dispatch> norm_and_rotation(const Dispatch& first, const Dispatch& second) {
  auto norm = call_of(shaders::rms_norm::rms_norm, first);
  const auto x = norm ? input_of(*norm) : std::nullopt;
  if (!norm || !x || norm->kernel.ROTATION != 0) return std::nullopt;
  auto& [kernel, p, groups] = *norm;
  const auto rotation =
      rotation_of(second, kernel.TYPE, {p.result, x->bytes}, p.width, kernel.LANES);
  if (!rotation) return std::nullopt;
  const auto [block, rotated] = *rotation;
  const bool spares_sum =
      !kernel.ADDS || (rotated.avoids_or_equals({p.upstream.address, x->bytes}) &&
                       rotated.avoids_or_equals({p.parts, x->bytes}));
  if (!spares_sum || !rotated.avoids_or_equals(*x) || !rotated.avoids(weight_of(*norm)))
    return std::nullopt;
  kernel.ROTATION = block;
  p.rotated = rotated.first;
  return norm->dispatch();
}

std::optional<Dispatch> gate_and_rotation(const Dispatch& first, const Dispatch& second) {
  auto gated = call_of(shaders::gated::gated_activation, first);
  if (!gated) return std::nullopt;
  auto& [kernel, p, groups] = *gated;
  if (kernel.BACKWARD || !kernel.WHOLE_VECTORS || kernel.ROTATION != 0) return std::nullopt;
  const uint64_t row_bytes = p.width * item_bytes(kernel.TYPE);
  const auto gate = contiguous(p.gate, p.rows, row_bytes);
  const auto up = contiguous(p.up, p.rows, row_bytes);
  const auto rotation =
      rotation_of(second, kernel.TYPE, {p.results[0], p.rows * row_bytes}, p.width, kernel.THREADS);
  if (!gate || !up || !rotation) return std::nullopt;
  const auto [block, rotated] = *rotation;
  if (!rotated.avoids_or_equals(*gate) || !rotated.avoids_or_equals(*up)) return std::nullopt;
  kernel.ROTATION = block;
  p.results[1] = rotated.first;
  return gated->dispatch();
}

}  // namespace

bool fuse(Dispatch& first, const Dispatch& second) {
  if (vulkan::tuned("graph.fuse", 1) == 0) return false;
  for (const auto rule : {sum_and_norm, norm_and_rotation, gate_and_rotation}) {
    if (auto both = rule(first, second)) {
      first = std::move(*both);
      return true;
    }
  }
  return false;
}

}  // namespace gpuops::runtime
