// Chooses and dispatches the cross-entropy kernels.
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "ops/loss/op.h"

namespace gpuops::ops::cross_entropy {
namespace {

using bridge::Address;
using bridge::Chunk;
using bridge::Kernel;
using bridge::Launch;
using bridge::Layout;
using bridge::tuned;

constexpr int64_t kStateBytes = kStateWords * 4;
constexpr int64_t kMaxParts = 64;
constexpr int64_t kRowsPerThread = 8;
constexpr uint32_t kUnsent = 0xFFFFFFFF;

struct RowProblem {
  bridge::Rows logits;
  Address state;
  Address weight;
  uint32_t rows;
  uint32_t classes;
  uint32_t parts;
  uint32_t part_vectors;
  float softcap;
  float logit_scale;
};

struct LossProblem {
  Address losses;
  Address stats;
  Address denominator;
  float smoothing;
  float z_loss;
  float grad_scale;
  uint32_t padding;
};

struct LossParameters {
  RowProblem row;
  LossProblem loss;
  Address mailboxes;
  uint32_t patience;
  uint32_t first_class;
};

struct MergeParameters {
  RowProblem row;
  LossProblem loss;
  Address shards;
};

struct BackwardParameters {
  RowProblem row;
  Address gradient;
  Address upstream;
  uint32_t upstream_stride;
};

struct TargetParameters {
  Address target;
  Address weight;
  Address state;
  Address sums;
  Address fault;
  int64_t ignore_index;
  uint32_t rows;
  uint32_t classes;
  uint32_t first_class;
  uint32_t own_classes;
};

struct SumParameters {
  Address values;
  Address sums;
  Address divisor;
  uint32_t count;
};

enum class Pass : uint8_t { Loss, LossAndGradient, Gradient };

// How a row is shared out. It never depends on the chunk, so placement does not change the bits.
struct Plan {
  uint32_t threads;
  uint32_t held;
  int64_t parts;
  int64_t part_vectors;
};

Plan plan_rows(const bridge::DeviceInfo& device, const Tensor& logits, int64_t rows, Pass pass) {
  const int64_t vectors = std::max<int64_t>(1, logits.size(-1) * logits.element_size() / 16);
  int64_t threads = pass == Pass::LossAndGradient ? 128 : 256;
  int64_t held = pass == Pass::LossAndGradient ? 8 : 4;
  // A part that fits in registers is read once. The loss alone needs parts only to fill the GPU.
  bool split = pass == Pass::Gradient ||
               (device.features.concurrent_groups && (pass == Pass::LossAndGradient || rows < 512));
  if (device.is_software()) {
    // One subgroup a row spares the barriers. Old lavapipe ends a shader after 65,535 iterations.
    threads = ceil_div(vectors, 4096);
    held = 2;
    split = false;
  } else if (!split && pass == Pass::LossAndGradient) {
    // Few rows at a time, so that the second read finds them in the cache.
    threads = 1024;
    held = 4;
  }
  held = tuned("cross_entropy.held", held);
  threads =
      tuned("cross_entropy.threads", workgroup_size(device, ceil_div(vectors, held), threads));
  const int64_t parts = tuned("cross_entropy.split", split ? 1 : 0) != 0
                            ? std::min(kMaxParts, ceil_div(vectors, threads * held))
                            : 1;
  return {u32(threads), u32(held), parts, round_up(ceil_div(vectors, parts), device.subgroup_size)};
}

// The kernel's own constants follow those of shaders/loss/row.glsl.
Kernel row_kernel(const char* shader, const Launch& launch, const Plan& plan, const Tensor& logits,
                  const Tensor& weight, const Transform& transform, std::array<bool, 5> own) {
  return {shader,
          plan.threads,
          {float_type(logits), launch.device().features.native_half, plan.held, float_type(weight),
           transform.smoothed, transform.logit_scale != 1, transform.softcap.has_value(), own[0],
           own[1], own[2], own[3], own[4]}};
}

RowProblem row_problem(const bridge::Rows& logits, Address state, Address weight, Chunk chunk,
                       int64_t classes, const Plan& plan, const Transform& transform) {
  return {.logits = logits,
          .state = state + chunk.first * kStateBytes,
          .weight = weight,
          .rows = u32(chunk.count),
          .classes = u32(classes),
          .parts = u32(plan.parts),
          .part_vectors = u32(plan.part_vectors),
          .softcap = static_cast<float>(transform.softcap.value_or(1)),
          .logit_scale = static_cast<float>(transform.logit_scale)};
}

uint32_t reduction_threads(const Launch& launch) {
  return workgroup_size(launch.device(), 1024, launch.device().is_software() ? 64 : 1024);
}

int64_t reduction_groups(const Launch& launch, int64_t count) {
  return std::max<int64_t>(1, ceil_div(count, reduction_threads(launch) * kRowsPerThread));
}

// A tree in a fixed order, so the same values give the same bits.
void sum(Launch& launch, Address values, int64_t count, Address result, Address divisor) {
  const int64_t groups = reduction_groups(launch, count);
  const Address sums = groups == 1 ? result : launch.scratch(groups * 4);
  launch.dispatch({"sum", reduction_threads(launch), {kRowsPerThread}},
                  SumParameters{values, sums, groups == 1 ? divisor : 0, u32(count)}, groups);
  if (groups > 1) sum(launch, sums, groups, result, divisor);
}

// Returns the address of the mean's denominator, or 0.
Address prepare_targets(Launch& launch, const Inputs& in, Address weight, Address state) {
  const int64_t groups = reduction_groups(launch, in.target.numel());
  const Address normalizer = launch.dense(bridge::read(in.normalizer));
  const TargetParameters parameters{
      .target = launch.dense(bridge::read(in.target)),
      .weight = weight,
      .state = state,
      .sums = launch.scratch(groups * 4),
      .fault = launch.fault_slot("fused_cross_entropy: target {} is outside the {} classes"),
      .ignore_index = in.options.ignore_index,
      .rows = u32(in.target.numel()),
      .classes = u32(in.slice.total),
      .first_class = u32(in.slice.first),
      .own_classes = u32(in.logits.size(-1))};
  launch.dispatch({"cross_entropy_targets",
                   reduction_threads(launch),
                   {float_type(in.weight), 0, kRowsPerThread, u32(in.target.element_size())}},
                  parameters, groups);
  if (in.options.reduction != "mean" || normalizer != 0) return normalizer;
  if (groups == 1) return parameters.sums;
  const Address total = launch.scratch(4);
  sum(launch, parameters.sums, groups, total, 0);
  return total;
}

void launch_backward(const Tensor& upstream, const Tensor& logits, const Tensor& state,
                     const Tensor& weight, const Transform& transform, const Tensor& gradient,
                     bool rescale) {
  if (logits.numel() == 0) return;
  const int64_t rows = state.size(0);
  const int64_t classes = logits.size(-1);
  const bridge::View from = gradient.defined() ? bridge::read(logits, Layout::Rows)
                                               : bridge::update(logits, Layout::Rows);
  const bridge::View to = bridge::write(gradient, Layout::Rows);

  Launch launch(logits.device());
  const Plan plan = plan_rows(launch.device(), logits, rows, Pass::Gradient);
  const Address states = launch.dense(bridge::read(state));
  const Address weights = launch.dense(bridge::read(weight));
  const Address upstreams = launch.dense(bridge::read(upstream));
  const uint32_t upstream_stride = upstream.defined() && upstream.numel() > 1 ? 4 : 0;
  launch.for_chunks(rows, {from, to}, [&](Chunk chunk) {
    const bridge::Rows in = launch.rows(from, chunk);
    const bridge::Rows out = gradient.defined() ? launch.rows(to, chunk) : bridge::Rows{};
    const bool aligned =
        !gradient.defined() ||
        (in.run_stride == 0 &&
         ((in.address - out.address) | (in.row_stride - out.row_stride)) % 16 == 0);
    const BackwardParameters parameters{
        .row = row_problem(in, states, weights, chunk, classes, plan, transform),
        .gradient = out.address,
        .upstream = upstreams + chunk.first * upstream_stride,
        .upstream_stride = upstream_stride};
    launch.dispatch(row_kernel("cross_entropy_backward", launch, plan, logits, weight, transform,
                               {rescale, aligned}),
                    parameters, chunk.count * plan.parts);
  });
  launch.finish();
}

// Binds the loss's outputs, lets `dispatch` write each row's, and sums them.
template <class Dispatch>
void compute_losses(Launch& launch, const Inputs& in, const std::optional<SinglePass>& single_pass,
                    const Tensor& loss, const Tensor& stats, Address denominator,
                    const Dispatch& dispatch) {
  const int64_t rows = in.target.numel();
  const bool reduced = in.options.reduction != "none";
  const Address result = launch.dense(bridge::write(loss));
  const LossProblem problem{
      .losses = reduced ? launch.scratch(rows * 4) : result,
      .stats = launch.dense(bridge::write(stats)),
      .denominator = denominator,
      .smoothing = static_cast<float>(in.options.label_smoothing),
      .z_loss = static_cast<float>(in.options.z_loss),
      .grad_scale = static_cast<float>(single_pass ? single_pass->grad_scale.value_or(0) : 1)};
  dispatch(problem);
  if (reduced) sum(launch, problem.losses, rows, result, denominator);
}

bool chooses_scale(const std::optional<SinglePass>& single_pass) {
  return single_pass && single_pass->may_choose();
}

// With a process group, `loss.losses` gets each row's shard.
void dispatch_rows(Launch& launch, const Inputs& in, const std::optional<SinglePass>& single_pass,
                   Address weight, Address states, const LossProblem& loss) {
  const int64_t rows = in.target.numel();
  const bool shard = in.options.group.exists();
  const Transform transform = in.options.transform();
  const bridge::View logits =
      single_pass ? bridge::update(in.logits, Layout::Rows) : bridge::read(in.logits, Layout::Rows);
  const Plan plan =
      plan_rows(launch.device(), in.logits, rows, single_pass ? Pass::LossAndGradient : Pass::Loss);
  const Kernel kernel = row_kernel(
      "cross_entropy", launch, plan, in.logits, in.weight, transform,
      {in.stats, chooses_scale(single_pass), single_pass.has_value(), plan.parts > 1, shard});
  const int64_t mailbox_bytes =
      plan.parts * (8 + (transform.smoothed ? 8 : 0) + (in.stats ? 8 : 0));
  launch.for_chunks(rows, {logits}, [&](Chunk chunk) {
    LossParameters parameters{
        .row = row_problem(launch.rows(logits, chunk), states, weight, chunk, in.logits.size(-1),
                           plan, transform),
        .loss = loss,
        .mailboxes = plan.parts > 1 ? launch.scratch(chunk.count * mailbox_bytes, kUnsent) : 0,
        .patience = u32(tuned("cross_entropy.patience", 256)),
        .first_class = u32(in.slice.first)};
    parameters.loss.losses += chunk.first * (shard ? kShardWords * 4 : 4);
    parameters.loss.stats += chunk.first * 8;
    launch.dispatch(kernel, parameters, chunk.count * plan.parts);
  });
}

// Every rank's shard of every row: int32 [ranks, rows, kShardWords].
Tensor gather_shards(const Inputs& in, const Tensor& state) {
  const ProcessGroup& group = in.options.group;
  Tensor shards = at::zeros({group.size, in.target.numel(), kShardWords}, state.options());
  Launch launch(in.logits.device());
  const Address weight = launch.dense(bridge::read(in.weight));
  const Address states = launch.dense(bridge::write(state));
  const Address own = launch.dense(bridge::update(shards[group.rank]));
  prepare_targets(launch, in, weight, states);
  dispatch_rows(launch, in, std::nullopt, weight, states, {.losses = own});
  launch.finish();
  // Adding zeros to integers is a gather that every backend has.
  group.all_reduce(shards);
  return shards;
}

void launch_sharded_loss(const Inputs& in, const std::optional<SinglePass>& single_pass,
                         const Tensor& loss, const Tensor& state, const Tensor& stats) {
  const int64_t rows = in.target.numel();
  const Transform transform = in.options.transform();
  const Tensor shards = gather_shards(in, state);
  const Tensor denominator = in.normalizer.defined() || in.options.reduction != "mean"
                                 ? in.normalizer
                                 : shards.view(at::kFloat).select(2, kShardWords - 1).sum();
  Launch launch(in.logits.device());
  const Plan plan{
      .threads = workgroup_size(launch.device(), 64, 64), .held = 1, .parts = shards.size(0)};
  const RowProblem row = row_problem({}, launch.dense(bridge::update(state)), 0, {0, rows},
                                     in.slice.total, plan, transform);
  const Address gathered = launch.dense(bridge::read(shards));
  compute_losses(launch, in, single_pass, loss, stats, launch.dense(bridge::read(denominator)),
                 [&](const LossProblem& problem) {
                   launch.dispatch(row_kernel("cross_entropy_merge", launch, plan, in.logits, {},
                                              transform, {in.stats, chooses_scale(single_pass)}),
                                   MergeParameters{row, problem, gathered},
                                   ceil_div(rows, plan.threads));
                 });
  launch.finish();
  if (single_pass) launch_gradient({}, in.logits, state, in.weight, transform, {});
}

}  // namespace

void launch_loss(const Inputs& in, const std::optional<SinglePass>& single_pass, const Tensor& loss,
                 const Tensor& state, const Tensor& stats) {
  if (in.options.group.exists()) {
    launch_sharded_loss(in, single_pass, loss, state, stats);
    return;
  }
  Launch launch(in.logits.device());
  const Address weight = launch.dense(bridge::read(in.weight));
  const Address states = launch.dense(bridge::write(state));
  const Address denominator = prepare_targets(launch, in, weight, states);
  compute_losses(launch, in, single_pass, loss, stats, denominator,
                 [&](const LossProblem& problem) {
                   dispatch_rows(launch, in, single_pass, weight, states, problem);
                 });
  launch.finish();
}

void launch_gradient(const Tensor& upstream, const Tensor& logits, const Tensor& state,
                     const Tensor& weight, const Transform& transform, const Tensor& gradient) {
  launch_backward(upstream, logits, state, weight, transform, gradient, false);
}

void launch_rescale(const Tensor& upstream, const Tensor& stored, const Tensor& state) {
  launch_backward(upstream, stored, state, {}, {.logit_scale = 1}, {}, true);
}

}  // namespace gpuops::ops::cross_entropy
