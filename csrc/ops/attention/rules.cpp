// In a graph, the last workgroup of a decoding dispatch merges the splits. That takes counters
// which start at 0, and only a graph has memory that lasts. See shaders/attention/last_split.glsl.
#include "ops/attention/plan.h"
#include "runtime/passes.h"

namespace gpuops::ops::attention {
namespace {

using Call = vulkan::Call<shader::Parameters, shader::Constants>;

constexpr int64_t kMostCounters = 4096;

struct Merging {
  Call call;

  Call lowered(runtime::Keep keep) const {
    const std::vector<uint32_t> counters(call.groups / call.p.splits);
    Call merging = call;
    merging.kernel.MERGES = true;
    merging.p.mask_ranges = keep(std::as_bytes(std::span(counters)));
    return merging;
  }
};

std::optional<Merging> with_merge(Call splits, Call merge,
                                  const runtime::Surroundings& /*around*/) {
  // A later slice of a grid starts elsewhere, so one that starts at 0 and comes last is whole.
  const bool is_pair = splits.kernel.shader == shader::attention_decode.name &&
                       splits.p.problem == merge.p.problem && splits.p.splits > 1 &&
                       splits.p.sharers == 0 && merge.p.sharers == 1 && splits.p.groups.first == 0;
  if (!is_pair || splits.groups / splits.p.splits > kMostCounters) return std::nullopt;
  return Merging{splits};
}

const runtime::FusionRule rule(with_merge);

}  // namespace
}  // namespace gpuops::ops::attention
