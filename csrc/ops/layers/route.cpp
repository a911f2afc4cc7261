// A router's softmax, top-k and renormalization, in one dispatch.
#include "shaders/layers/route.comp"

#include "ops/registration.h"
#include "ops/rows.h"

namespace gpuops::ops::layers {
namespace {

namespace shader = shaders::route;

constexpr const char* kOp = "_route";

// Gives the shares, in float32 if they are `wide`, and the chosen experts.
template <bool kMeta>
std::tuple<Tensor, Tensor> route(const Tensor& logits, int64_t count, bool normalized, bool wide) {
  Checker(kOp, "logits", logits).floating("logits", logits);
  TORCH_CHECK(logits.dim() == 2 && count > 0 && logits.sym_size(1) >= count &&
                  logits.sym_size(1) <= int64_t{shader::MOST_EXPERTS},
              kOp, ": expected logits of [tokens, ", count, " to ", shader::MOST_EXPERTS,
              " experts], got ", logits.sym_sizes());
  const c10::SymDimVector sizes{logits.sym_size(0), count};
  const Tensor shares =
      result_beside<kMeta>(logits, sizes, wide ? at::kFloat : logits.scalar_type());
  const Tensor choices = result_beside<kMeta>(logits, sizes, at::kLong);
  if (kMeta) return {shares, choices};

  const int64_t experts = logits.size(1);
  const std::array views{runtime::read(logits), runtime::write(shares), runtime::write(choices)};
  runtime::Launch launch(logits.device(), runtime::Overlap::WhenDisjoint);
  const auto kernel =
      shader::route({.THREADS = workgroup_size(launch.device(), experts,
                                               std::min(launch.device().tuning.widest_group, 256U)),
                     .TYPE = float_type(logits),
                     .EXPERTS = experts,
                     .CHOICES = count,
                     .NORMALIZED = normalized,
                     .FLOAT_SHARES = wide});
  const auto route_chunk = [&](runtime::Chunk chunk) {
    const auto bind = [&](size_t i) {
      return launch.dense(views.at(i).narrow(0, chunk.first, chunk.count));
    };
    launch.dispatch(
        kernel,
        {.logits = bind(0), .shares = bind(1), .choices = bind(2), .tokens = u32(chunk.count)},
        chunk.count);
  };
  launch.for_chunks(
      logits.size(0), views, route_chunk,
      {.max_rows = 1 << 20, .flops = 32.0 * static_cast<double>(logits.numel() * experts)});
  launch.finish();
  return {shares, choices};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def("_route(Tensor logits, int count, bool normalized, bool wide) -> (Tensor, Tensor)");
  implement<&route<false>, &route<true>>(m, kOp);
}

}  // namespace gpuops::ops::layers
