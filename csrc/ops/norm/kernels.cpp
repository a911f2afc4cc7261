// Records the norms' kernels, and joins them with their neighbours in a graph.
#include "ops/meanings.h"
#include "ops/norm/op.h"
#include "ops/norm/plan.h"
#include "ops/rows.h"

namespace gpuops::ops::norm {
namespace {

using Call = vulkan::Call<shader::Parameters, shader::Constants>;

// Its input, if it is a forward call that holds its rows in registers and writes nothing else.
std::optional<Range> joinable_input(const Call& norm) {
  const auto& [kernel, p, groups] = norm;
  if (kernel.BACKWARD || kernel.SAVED || kernel.WIDE || !kernel.WHOLE_VECTORS || kernel.ROTATION ||
      kernel.ADDS_AFTER)
    return std::nullopt;
  return range_of(p.x, p.rows, p.width * item_bytes(kernel.TYPE));
}

Range weight_of(const Call& norm) {
  return {norm.p.weight, static_cast<uint64_t>(norm.p.width * item_bytes(norm.kernel.WEIGHT_TYPE))};
}

std::optional<Call> sum_and_norm(Sum sum, Call norm, const runtime::Surroundings& /*around*/) {
  auto& [kernel, p, groups] = norm;
  const Range result{p.result, sum.result.bytes};
  if (joinable_input(norm) != sum.result || kernel.TYPE != sum.type ||
      !avoids_or_equals(result, sum.a) || !avoids_or_equals(result, sum.b) ||
      !sum.result.avoids(weight_of(norm))) {
    return std::nullopt;
  }
  kernel.ADDS = true;
  p.extras[shader::SUM] = sum.result.first;
  p.upstream = p.x;
  p.x.address = sum.a.first;
  p.upstream.address = sum.b.first;
  return norm;
}

std::optional<Call> norm_and_rotation(Call norm, Rotation rotation,
                                      const runtime::Surroundings& around) {
  auto& [kernel, p, groups] = norm;
  const auto x = joinable_input(norm);
  const auto spares = [&](Address rows) {
    return avoids_or_equals(rotation.result, {rows, rotation.x.bytes});
  };
  if (!x || !rotation.can_follow(kernel.TYPE, {p.result, x->bytes}, p.width, kernel.LANES) ||
      !spares(x->first) || !rotation.result.avoids(weight_of(norm)) ||
      (kernel.ADDS && !(spares(p.upstream.address) && spares(p.extras[shader::SUM])))) {
    return std::nullopt;
  }
  kernel.ROTATION = rotation.block;
  p.extras[shader::ROTATED] = rotation.result.first;
  if (!around.is_needed(rotation.x)) p.result = 0;
  return norm;
}

// Gemma normalizes a block's result before it adds the residual.
std::optional<Call> norm_and_sum(Call norm, Sum sum, const runtime::Surroundings& around) {
  auto& [kernel, p, groups] = norm;
  const auto x = joinable_input(norm);
  if (sum.b.first == p.result) std::swap(sum.a, sum.b);
  if (!x || kernel.ADDS || kernel.TYPE != sum.type || sum.a != Range{p.result, x->bytes} ||
      around.first.may_write(sum.b) || !avoids_or_equals(sum.result, sum.a) ||
      !avoids_or_equals(sum.result, *x) || !sum.result.avoids(weight_of(norm)) ||
      kernel.BIAS_TYPE != ABSENT) {
    return std::nullopt;
  }
  kernel.ADDS_AFTER = true;
  p.extras[shader::SUM] = sum.result.first;
  p.upstream = p.x;
  p.upstream.address = sum.b.first;
  return norm;
}

const std::array rules{runtime::FusionRule(sum_and_norm), runtime::FusionRule(norm_and_rotation),
                       runtime::FusionRule(norm_and_sum)};

}  // namespace

void launch_norm(const Problem& problem, const Tensor& result, at::TensorList gradients) {
  const int64_t width = problem.x.size(-1);
  const int64_t rows = problem.x.numel() / width;
  const bool backward = problem.upstream.defined();
  const runtime::View x = read_rows(problem.x);
  const runtime::View upstream = read_rows(problem.upstream);
  const runtime::View out = write_rows(result, width);

  runtime::Launch launch(result.device(), runtime::Overlap::WhenDisjoint);
  auto [kernel, turns, bundle_rows] = plan(
      launch.device(),
      {float_type(result), rows, width, problem.means.defined(), backward, std::ssize(gradients)});
  kernel.WEIGHT_TYPE = float_type(problem.weight);
  kernel.BIAS_TYPE = float_type(problem.bias);
  kernel.SAVED = problem.scales.defined();
  const int64_t bundles = ceil_div(rows, bundle_rows);
  const int64_t line_bytes = round_up(width, 8) * 4;
  const int64_t part_bytes = std::ssize(gradients) * line_bytes;
  const auto statistic = [&](const Tensor& tensor) {
    return launch.dense(backward ? runtime::read(tensor) : runtime::write(tensor));
  };
  const Address means = statistic(problem.means);
  const Address scales = statistic(problem.scales);
  const Address weight = launch.dense(runtime::read(problem.weight));
  const Address bias = launch.dense(runtime::read(problem.bias));
  const Address parts = gradients.empty() ? 0 : launch.scratch(bundles * part_bytes);
  const auto normalize_chunk = [&](runtime::Chunk chunk) {
    const shader::Parameters p{
        .x = launch.rows(x, chunk),
        .upstream = backward ? launch.rows(upstream, chunk) : runtime::Rows{},
        .weight = weight,
        .result = launch.rows(out, chunk).address,
        .extras = {means + 4 * chunk.first, scales + 4 * chunk.first,
                   backward ? parts + chunk.first / bundle_rows * part_bytes : bias},
        .rows = u32(chunk.count),
        .width = u32(width),
        .turns = u32(turns),
        .epsilon = static_cast<float>(problem.eps),
        .weight_offset = static_cast<float>(problem.weight.defined() ? problem.weight_offset : 1)};
    kernel.WHOLE_VECTORS = has_whole_vectors(p.x) && has_whole_vectors(p.upstream) &&
                           (weight | bias | p.result | width * x.item_size) % 16 == 0;
    launch.dispatch(kernel, p, ceil_div(chunk.count, bundle_rows));
  };
  launch.for_chunks(rows, {x, upstream, out}, normalize_chunk, {.multiple = bundle_rows});
  for (int64_t i = 0; i < std::ssize(gradients); ++i) {
    launch.dispatch(shader::norm_sum({.THREADS = workgroup_size(launch.device(), 256),
                                      .TYPE = float_type(gradients[i]),
                                      .GRADIENTS = gradients.size()}),
                    {.parts = parts + i * line_bytes,
                     .result = launch.dense(runtime::write(gradients[i])),
                     .count = u32(bundles),
                     .width = u32(width)},
                    ceil_div(width, int64_t{4} * shader::SUM_QUADS),
                    i == 0 ? runtime::Order::AfterEarlier : runtime::Order::Independent);
  }
  launch.finish();
}

}  // namespace gpuops::ops::norm

std::optional<gpuops::ops::Norm> gpuops::ops::Norm::of(const std::any& meaning) {
  auto call = runtime::meaning_as<norm::Call>(meaning);
  if (!call) return std::nullopt;
  auto& [kernel, p, groups] = *call;
  const uint32_t rotation = std::exchange(kernel.ROTATION, 0);
  const auto x = norm::joinable_input(*call);
  if (!x || kernel.shader != shaders::norm::rms_norm.name || kernel.ADDS ||
      kernel.BIAS_TYPE != ABSENT)
    return std::nullopt;
  return Norm{.type = kernel.TYPE,
              .weight_type = kernel.WEIGHT_TYPE,
              .width = p.width,
              .x = *x,
              .weight = norm::weight_of(*call),
              .result = {rotation != 0 ? p.extras[shaders::norm::ROTATED] : p.result, x->bytes},
              .epsilon = p.epsilon,
              .weight_offset = p.weight_offset,
              .rotation = rotation,
              .lanes = kernel.LANES,
              .shuffled = kernel.SHUFFLED,
              .held = kernel.HELD};
}
