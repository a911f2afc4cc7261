// Records the cross-entropy kernels.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "ops/loss/op.h"

namespace gpuops::ops::cross_entropy {
namespace {

using runtime::Chunk;
using runtime::Launch;
using runtime::Layout;
using shader::LossProblem;
using shader::RowProblem;

shader::Constants with_options(shader::Constants constants, const Tensor& weight,
                               const Transform& transform) {
  constants.WEIGHT_TYPE = float_type(weight);
  constants.SMOOTHED = transform.smoothed;
  constants.SCALED = transform.logit_scale != 1;
  constants.CAPPED = transform.softcap.has_value();
  return constants;
}

shader::Constants with_options(shader::Constants constants, const Inputs& in,
                               const std::optional<SinglePass>& single_pass) {
  constants.ARGMAX = in.stats;
  constants.CHOOSE_SCALE = single_pass && single_pass->may_choose();
  return with_options(constants, in.weight, in.options.transform());
}

RowProblem row_problem(const runtime::Rows& logits, Address state, Address weight, Chunk chunk,
                       int64_t classes, const Plan& plan, const Transform& transform) {
  return {.logits = logits,
          .state = state + chunk.first * shader::STATE_BYTES,
          .weight = weight,
          .rows = u32(chunk.count),
          .classes = u32(classes),
          .parts = u32(plan.parts),
          .part_vectors = u32(plan.part_vectors),
          .softcap = static_cast<float>(transform.softcap.value_or(1)),
          .logit_scale = static_cast<float>(transform.logit_scale)};
}

uint32_t reduction_threads(const Launch& launch) {
  return workgroup_size(launch.device(), launch.device().tuning.widest_group);
}

int64_t reduction_groups(const Launch& launch, int64_t count) {
  return std::max<int64_t>(1, ceil_div(count, reduction_threads(launch) * shader::PER_THREAD));
}

void launch_backward(const Tensor& upstream, const Tensor& logits, const Tensor& state,
                     const Tensor& weight, const Transform& transform, const Tensor& gradient,
                     bool rescale) {
  if (logits.numel() == 0) return;
  const int64_t rows = state.size(0);
  const int64_t classes = logits.size(-1);
  const runtime::View from = gradient.defined() ? runtime::read(logits, Layout::Rows)
                                                : runtime::update(logits, Layout::Rows);
  const runtime::View to = runtime::write(gradient, Layout::Rows);

  Launch launch(logits.device());
  const Plan plan = plan_rows(launch.device(), float_type(logits), rows, classes, Pass::Gradient);
  auto kernel = shader::cross_entropy_backward(with_options(plan.constants, weight, transform));
  kernel.RESCALE = rescale;
  const Address states = launch.dense(runtime::read(state));
  const Address weights = launch.dense(runtime::read(weight));
  const Address upstreams = launch.dense(runtime::read(upstream));
  const uint32_t upstream_stride = upstream.defined() && upstream.numel() > 1 ? 4 : 0;
  launch.for_chunks(rows, {from, to}, [&](Chunk chunk) {
    const runtime::Rows in = launch.rows(from, chunk);
    const runtime::Rows out = gradient.defined() ? launch.rows(to, chunk) : runtime::Rows{};
    kernel.ALIGNED = !gradient.defined() ||
                     (in.run_stride == 0 &&
                      ((in.address - out.address) | (in.row_stride - out.row_stride)) % 16 == 0);
    const shader::BackwardParameters parameters{
        .row = row_problem(in, states, weights, chunk, classes, plan, transform),
        .gradient = out.address,
        .upstream = upstreams + chunk.first * upstream_stride,
        .upstream_stride = upstream_stride};
    launch.dispatch(kernel, parameters, chunk.count * plan.parts);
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
  const Address result = launch.dense(runtime::write(loss));
  const LossProblem problem{
      .losses = reduced ? launch.scratch(rows * 4) : result,
      .stats = launch.dense(runtime::write(stats)),
      .denominator = denominator,
      .smoothing = static_cast<float>(in.options.label_smoothing),
      .z_loss = static_cast<float>(in.options.z_loss),
      .grad_scale = static_cast<float>(single_pass ? single_pass->grad_scale.value_or(0) : 1)};
  dispatch(problem);
  if (reduced) sum(launch, problem.losses, rows, result, denominator);
}

// With a process group, `loss.losses` gets each row's shard.
void dispatch_rows(Launch& launch, const Inputs& in, const std::optional<SinglePass>& single_pass,
                   Address weight, Address states, const LossProblem& loss) {
  const int64_t rows = in.target.numel();
  const bool shard = in.options.group.exists();
  const Transform transform = in.options.transform();
  const runtime::View logits = single_pass ? runtime::update(in.logits, Layout::Rows)
                                           : runtime::read(in.logits, Layout::Rows);
  const Plan plan = plan_rows(launch.device(), float_type(in.logits), rows, in.logits.size(-1),
                              single_pass ? Pass::LossAndGradient : Pass::Loss);
  auto kernel = shader::cross_entropy(with_options(plan.constants, in, single_pass));
  kernel.GRADIENT = single_pass.has_value();
  kernel.SPLIT = plan.parts > 1;
  kernel.SHARD = shard;
  const int64_t mailbox_bytes =
      plan.parts * (8 + (transform.smoothed ? 8 : 0) + (in.stats ? 8 : 0));
  launch.for_chunks(rows, {logits}, [&](Chunk chunk) {
    shader::LossParameters parameters{
        .row = row_problem(launch.rows(logits, chunk), states, weight, chunk, in.logits.size(-1),
                           plan, transform),
        .loss = loss,
        .mailboxes =
            plan.parts > 1 ? launch.scratch(chunk.count * mailbox_bytes, shader::UNSENT) : 0,
        .patience = u32(tuned("cross_entropy.patience", 256)),
        .first_class = u32(in.slice.first)};
    parameters.loss.losses += chunk.first * (shard ? shader::SHARD_BYTES : 4);
    parameters.loss.stats += chunk.first * 8;
    launch.dispatch(kernel, parameters, chunk.count * plan.parts);
  });
}

// Every rank's shard of every row: int32 [ranks, rows, words].
Tensor gather_shards(const Inputs& in, const Tensor& state) {
  const ProcessGroup& group = in.options.group;
  Tensor shards =
      at::zeros({group.size, in.target.numel(), shader::SHARD_BYTES / 4}, state.options());
  Launch launch(in.logits.device());
  const Address weight = launch.dense(runtime::read(in.weight));
  const Address states = launch.dense(runtime::write(state));
  const Address own = launch.dense(runtime::update(shards[group.rank]));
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
  const Tensor denominator =
      in.normalizer.defined() || in.options.reduction != "mean"
          ? in.normalizer
          : shards.view(at::kFloat).select(2, offsetof(shader::Shard, target_weight) / 4).sum();
  Launch launch(in.logits.device());
  const Plan plan{{.THREADS = workgroup_size(launch.device(), 64)}, shards.size(0)};
  const auto kernel = shader::cross_entropy_merge(with_options(plan.constants, in, single_pass));
  const RowProblem row = row_problem({}, launch.dense(runtime::update(state)), 0, {0, rows},
                                     in.slice.total, plan, transform);
  const Address gathered = launch.dense(runtime::read(shards));
  compute_losses(launch, in, single_pass, loss, stats, launch.dense(runtime::read(denominator)),
                 [&](const LossProblem& problem) {
                   launch.dispatch(kernel, {.row = row, .loss = problem, .shards = gathered},
                                   ceil_div(rows, kernel.THREADS));
                 });
  launch.finish();
  if (single_pass) launch_gradient({}, in.logits, state, in.weight, transform, {});
}

}  // namespace

// A tree in a fixed order, so the same values give the same bits.
void sum(Launch& launch, Address values, int64_t count, Address result, Address divisor) {
  const int64_t groups = reduction_groups(launch, count);
  const Address sums = groups == 1 ? result : launch.scratch(groups * 4);
  launch.dispatch(
      shader::sum({.THREADS = reduction_threads(launch)}),
      {.values = values, .sums = sums, .divisor = groups == 1 ? divisor : 0, .count = u32(count)},
      groups);
  if (groups > 1) sum(launch, sums, groups, result, divisor);
}

Address prepare_targets(Launch& launch, const Inputs& in, Address weight, Address state,
                        Address total) {
  const int64_t groups = reduction_groups(launch, in.target.numel());
  const Address normalizer = launch.dense(runtime::read(in.normalizer));
  const shader::TargetParameters parameters{
      .target = launch.dense(runtime::read(in.target)),
      .weight = weight,
      .state = state,
      .sums = launch.scratch(groups * 4),
      .fault = launch.fault_slot("fused_cross_entropy: target {} is outside the {} classes"),
      .ignore_index = in.options.ignore_index,
      .rows = u32(in.target.numel()),
      .classes = u32(in.slice.total),
      .first_class = u32(in.slice.first),
      .own_classes = u32(in.logits.size(-1))};
  launch.dispatch(shader::cross_entropy_targets({.THREADS = reduction_threads(launch),
                                                 .WEIGHT_TYPE = float_type(in.weight),
                                                 .INDEX_BYTES = in.target.element_size()}),
                  parameters, groups);
  if (in.options.reduction != "mean" || normalizer != 0) return normalizer;
  if (groups == 1 && total == 0) return parameters.sums;
  if (total == 0) total = launch.scratch(4);
  sum(launch, parameters.sums, groups, total, 0);
  return total;
}

void check_targets_by_kernel(Inputs& in) {
  const Tensor total = at::empty({}, in.target.options().dtype(at::kFloat));
  const bool counts = in.options.reduction == "mean" && !in.normalizer.defined();
  Launch launch(in.target.device());
  prepare_targets(launch, in, launch.dense(runtime::read(in.weight)), 0,
                  counts ? launch.dense(runtime::write(total)) : 0);
  launch.finish();
  Launch(in.target.device()).finish();  // raises the fault
  if (counts) in.normalizer = total;
}

void launch_loss(const Inputs& in, const std::optional<SinglePass>& single_pass, const Tensor& loss,
                 const Tensor& state, const Tensor& stats) {
  if (in.options.group.exists()) {
    launch_sharded_loss(in, single_pass, loss, state, stats);
    return;
  }
  // One submission for all three steps: a switch between CUDA and Vulkan costs about 0.3 ms.
  Launch launch(in.logits.device());
  const Address weight = launch.dense(runtime::read(in.weight));
  const Address states = launch.dense(runtime::write(state));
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
