// Draws the next tokens as transformers' penalty, temperature, top-k, top-p and min-p would have
// them drawn. Only `generate` calls it, on the `vulkan` device.
#include "device/generator.h"
#include "ops/registration.h"
#include "ops/rows.h"
#include "shaders/sampling/parameters.h"

namespace gpuops::ops::sampling {
namespace {

namespace shader = shaders::sampling;

constexpr const char* kOp = "_sample";
constexpr const char* kFault =
    "generate: a row of scores has a NaN, an infinity or no finite value, so no token can be drawn";
constexpr int64_t kBlock = int64_t{4} * shader::BLOCK_QUADS;

// `seen` says which tokens the penalty applies to, and gets those that are drawn.
Tensor sample(const Tensor& logits, const OptionalTensor& seen, double penalty, double temperature,
              int64_t top_k, double top_p, double min_p) {
  const Checker check(kOp, "logits", logits);
  check.floating("logits", logits);
  TORCH_CHECK(logits.is_privateuseone() && logits.dim() == 2 && logits.size(1) > 0 &&
                  logits.size(1) <= shader::MOST_BLOCKS * kBlock,
              kOp, ": expected vulkan rows of 1 to ", shader::MOST_BLOCKS * kBlock, " logits, got ",
              logits.sizes());
  TORCH_CHECK(
      penalty > 0 && temperature > 0 && top_k > 0 && top_p >= 0 && min_p >= 0, kOp,
      ": expected a positive penalty, temperature and top_k, and no negative top_p or min_p");
  if (seen) {
    check.dtype("seen", *seen, at::kBool);
    check.shape("seen", *seen, logits.sym_sizes());
  }
  const int64_t rows = logits.size(0);
  const int64_t tokens = logits.size(1);
  const int64_t blocks = ceil_div(tokens, kBlock);
  Tensor drawn = at::empty({rows}, logits.options().dtype(at::kLong));
  const device::Philox random = device::reserve_philox({}, logits.device());

  const runtime::View given = read_rows(logits);
  runtime::Launch launch(logits.device(), runtime::Overlap::WhenDisjoint);
  const DeviceInfo& info = launch.device();
  const shader::Constants for_scores{.THREADS = workgroup_size(info, 256, info.tuning.widest_group),
                                     .TYPE = float_type(logits),
                                     .PENALIZES = seen.has_value()};
  const shader::Constants for_draws{.THREADS = workgroup_size(info, 512, info.tuning.widest_group),
                                    .PENALIZES = seen.has_value()};
  const auto draw_chunk = [&](runtime::Chunk chunk) {
    const shader::Scores scores{
        .keys = launch.scratch(chunk.count * blocks * kBlock * 4),
        .bests = launch.scratch(chunk.count * blocks * 4),
        .seen = seen ? launch.dense(runtime::update(*seen).narrow(0, chunk.first, chunk.count)) : 0,
        .rows = u32(chunk.count),
        .tokens = u32(tokens),
        .blocks = u32(blocks)};
    launch.dispatch(shader::sampling_scores(for_scores),
                    {.scores = scores,
                     .logits = launch.rows(given, chunk),
                     .penalty = static_cast<float>(penalty),
                     .temperature = static_cast<float>(temperature)},
                    ceil_div(chunk.count * blocks * shader::BLOCK_QUADS, for_scores.THREADS));
    launch.dispatch(
        shader::sampling_draw(for_draws),
        {.scores = scores,
         .drawn = launch.dense(runtime::write(drawn).narrow(0, chunk.first, chunk.count)),
         .fault = launch.fault_slot(kFault),
         .seed = random.seed,
         .offset = random.offset,
         .first_row = u32(chunk.first),
         .top_k = u32(std::min<int64_t>(top_k, UINT32_MAX)),
         .top_p = static_cast<float>(top_p),
         .min_p = static_cast<float>(min_p)},
        chunk.count);
  };
  launch.for_chunks(rows, {given}, draw_chunk,
                    {.max_rows = 128, .flops = 1000.0 * static_cast<double>(logits.numel())});
  launch.finish();
  return drawn;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "_sample(Tensor logits, Tensor(a!)? seen, float penalty, float temperature, int top_k, "
      "float top_p, float min_p) -> Tensor",
      &sample);
}

}  // namespace gpuops::ops::sampling
