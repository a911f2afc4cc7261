// Records the kernels of linear_log_probs and linear_distillation_loss.
#include "ops/loss/linear_op.h"

namespace gpuops::ops::linear_cross_entropy {
namespace {

namespace shader = cross_entropy::shader;
using cross_entropy::Inputs;
using runtime::Chunk;
using runtime::Launch;
using runtime::View;

// A workspace's rows are padded, so the kernels can take whole quads.
View quads_of(const Tensor& logits, bool overwritten) {
  View view = overwritten ? runtime::update(logits, runtime::Layout::Rows)
                          : runtime::read(logits, runtime::Layout::Rows);
  view.sizes[1] = round_up(view.sizes[1], 4);
  return view;
}

shader::Constants constants_for(const Launch& launch, const Inputs& in, bool gradient) {
  return {.THREADS = cross_entropy::sweep_threads(launch.device(), in.logits.size(1)),
          .TYPE = float_type(in.logits),
          .SCALED = in.options.logit_scale != 1,
          .CAPPED = in.options.softcap.has_value(),
          .GRADIENT = gradient};
}

shader::LogitRows bind(Launch& launch, const Inputs& in, const View& logits, Chunk chunk) {
  return {.logits = launch.rows(logits, chunk),
          .rows = u32(chunk.count),
          .classes = u32(in.logits.size(1)),
          .softcap = static_cast<float>(in.options.softcap.value_or(1)),
          .logit_scale = static_cast<float>(in.options.logit_scale)};
}

runtime::ChunkRule several_sweeps(const View& logits) {
  return {.flops = 400 * static_cast<double>(logits.numel())};
}

}  // namespace

void launch_token_scores(const Inputs& in, const Tensor& upstream, const Tensor& scores,
                         const Tensor& stats) {
  const bool gradient = upstream.defined();
  const View logits = quads_of(in.logits, gradient);
  Launch launch(in.logits.device());
  const auto kernel = shader::token_scores(constants_for(launch, in, gradient));
  const Address target = launch.dense(runtime::read(in.target));
  const Address pairs = launch.dense(gradient ? runtime::read(upstream) : runtime::write(scores));
  const Address triples = gradient ? 0 : launch.dense(runtime::write(stats));
  const Address fault = launch.fault_slot("linear_log_probs: target {} is outside the {} classes");
  const auto score_chunk = [&](Chunk chunk) {
    launch.dispatch(kernel,
                    {.row = bind(launch, in, logits, chunk),
                     .target = target + chunk.first * 8,
                     .scores = pairs + chunk.first * 8,
                     .stats = triples + chunk.first * 12,
                     .fault = fault,
                     .ignore_index = in.options.ignore_index},
                    chunk.count);
  };
  launch.for_chunks(in.logits.size(0), {logits}, score_chunk, several_sweeps(logits));
  launch.finish();
}

void launch_distillation(const Inputs& in, const Tensor& teacher_logits, double beta,
                         const Tensor& upstream, const Tensor& losses) {
  const View student = quads_of(in.logits, upstream.defined());
  const View teacher = quads_of(teacher_logits, false);
  Launch launch(in.logits.device());
  auto kernel = shader::distillation(constants_for(launch, in, upstream.defined()));
  kernel.WEIGHT_TYPE = float_type(teacher_logits);
  const Address target = launch.dense(runtime::read(in.target));
  const Address results = launch.dense(runtime::write(losses));
  const Address upstreams = launch.dense(runtime::read(upstream));
  const uint32_t upstream_stride = upstream.defined() && upstream.numel() > 1 ? 4 : 0;
  const auto distill_chunk = [&](Chunk chunk) {
    launch.dispatch(kernel,
                    {.row = bind(launch, in, student, chunk),
                     .teacher = launch.rows(teacher, chunk),
                     .target = target + chunk.first * 8,
                     .losses = results + chunk.first * 4,
                     .upstream = upstreams + chunk.first * upstream_stride,
                     .upstream_stride = upstream_stride,
                     .beta = static_cast<float>(beta)},
                    chunk.count);
  };
  launch.for_chunks(in.logits.size(0), {student, teacher}, distill_chunk, several_sweeps(student));
  launch.finish();
}

}  // namespace gpuops::ops::linear_cross_entropy
