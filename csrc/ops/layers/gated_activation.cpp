// gated_activation and its gradients.
#include "shaders/layers/gated_activation.comp"

#include "ops/autograd.h"
#include "ops/meanings.h"
#include "ops/registration.h"
#include "ops/rows.h"

namespace gpuops::ops::layers {
namespace {

namespace shader = shaders::gated;

constexpr const char* kOp = "gated_activation";

struct Problem {
  Tensor gate;
  Tensor up;
  std::string_view activation;
  Tensor upstream;  // only for backward
};

void check(const Problem& problem) {
  const Checker check(kOp, "gate", problem.gate);
  check.floating("gate", problem.gate);
  for (const auto& [name, tensor] : {std::pair("up", problem.up), {"upstream", problem.upstream}}) {
    if (!tensor.defined()) continue;
    check.dtype(name, tensor, problem.gate.scalar_type());
    check.shape(name, tensor, problem.gate.sym_sizes());
  }
  TORCH_CHECK(problem.activation == "silu" || problem.activation == "gelu_tanh", kOp,
              ": expected activation to be 'silu' or 'gelu_tanh', got '", problem.activation, "'");
}

// Only backward has a `second` result.
void launch_gate(const Problem& problem, const Tensor& first, const Tensor& second) {
  const bool backward = second.defined();
  const runtime::View gate = read_rows(problem.gate);
  const runtime::View up = read_rows(problem.up);
  const runtime::View upstream = read_rows(problem.upstream);
  const int64_t width = gate.sizes.back();
  Checker(kOp, "gate", problem.gate).dimension("columns", width);
  const std::array results{write_rows(first, width), write_rows(second, width)};
  const int64_t vectors = ceil_div(width * gate.item_size, 16);

  runtime::Launch launch(first.device(), runtime::Overlap::WhenDisjoint);
  const uint32_t threads = workgroup_size(launch.device(), 256);
  const auto gate_chunk = [&](runtime::Chunk chunk) {
    const shader::Parameters p{
        .gate = launch.rows(gate, chunk),
        .up = launch.rows(up, chunk),
        .upstream = backward ? launch.rows(upstream, chunk) : runtime::Rows{},
        .results = {launch.rows(results[0], chunk).address,
                    backward ? launch.rows(results[1], chunk).address : 0},
        .rows = u32(chunk.count),
        .width = u32(width)};
    const bool whole = has_whole_vectors(p.gate) && has_whole_vectors(p.up) &&
                       has_whole_vectors(p.upstream) &&
                       (p.results[0] | p.results[1] | width * gate.item_size) % 16 == 0;
    launch.dispatch(shader::gated_activation({.THREADS = threads,
                                              .TYPE = float_type(first),
                                              .GELU = problem.activation == "gelu_tanh",
                                              .BACKWARD = backward,
                                              .WHOLE_VECTORS = whole}),
                    p, ceil_div(chunk.count * vectors, threads));
  };
  launch.for_chunks(results[0].sizes[0], {gate, up, upstream, results[0], results[1]}, gate_chunk,
                    {.max_rows = kMaxDimension / vectors});
  launch.finish();
}

using Call = vulkan::Call<shader::Parameters, shader::Constants>;

std::optional<Call> gate_and_rotation(Call gated, Rotation rotation,
                                      const runtime::Surroundings& around) {
  auto& [kernel, p, groups] = gated;
  const uint64_t row_bytes = p.width * item_bytes(kernel.TYPE);
  const auto gate = range_of(p.gate, p.rows, row_bytes);
  const auto up = range_of(p.up, p.rows, row_bytes);
  if (kernel.BACKWARD || !kernel.WHOLE_VECTORS || kernel.ROTATION != 0 || !gate || !up ||
      !rotation.can_follow(kernel.TYPE, {p.results[0], gate->bytes}, p.width, kernel.THREADS) ||
      !avoids_or_equals(rotation.result, *gate) || !avoids_or_equals(rotation.result, *up)) {
    return std::nullopt;
  }
  kernel.ROTATION = rotation.block;
  p.results[1] = rotation.result.first;
  if (!around.is_needed(rotation.x)) p.results[0] = 0;
  return gated;
}

const runtime::FusionRule rule(gate_and_rotation);

template <bool kMeta>
Tensor activate(const Tensor& gate, const Tensor& up, std::string_view activation) {
  const Problem problem{gate, up, activation};
  check(problem);
  Tensor result = result_like<kMeta>(gate);
  if (!kMeta && gate.numel() > 0) launch_gate(problem, result, {});
  return result;
}

template <bool kMeta>
std::tuple<Tensor, Tensor> gradients(const Tensor& upstream, const Tensor& gate, const Tensor& up,
                                     std::string_view activation) {
  const Problem problem{gate, up, activation, upstream};
  check(problem);
  // In ordinary memory, since torch's own functions come next.
  const Tensor of_gate = at::empty_symint(gate.sym_sizes(), gate.options());
  const Tensor of_up = at::empty_symint(gate.sym_sizes(), gate.options());
  if (!kMeta && gate.numel() > 0) launch_gate(problem, of_gate, of_up);
  return {of_gate, of_up};
}

Tensor below_autograd(const Tensor& gate, const Tensor& up, std::string_view activation) {
  static const auto op = find_op<decltype(activate<false>)>("gpuops::gated_activation");
  const at::AutoDispatchBelowADInplaceOrView below;
  return op.call(gate, up, activation);
}

struct GatedActivation : torch::autograd::Function<GatedActivation> {
  static Tensor forward(AutogradContext* context, const Tensor& gate, const Tensor& up,
                        std::string_view activation) {
    context->save_for_backward({gate, up});
    context->saved_data["activation"] = activation;
    return below_autograd(gate, up, activation);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const auto op =
        find_op<decltype(gradients<false>)>("gpuops::_gated_activation_backward");
    const variable_list saved = context->get_saved_variables();
    const auto [of_gate, of_up] = without_grad([&] {
      return op.call(grads[0], saved[0], saved[1],
                     context->saved_data["activation"].toStringView());
    });
    return {without_second_derivative(of_gate, grads[0]),
            without_second_derivative(of_up, grads[0]), Tensor()};
  }
};

Tensor differentiable(const Tensor& gate, const Tensor& up, std::string_view activation) {
  const bool to_gate = needs_grad(kOp, gate);
  if (!needs_grad(kOp, up) && !to_gate) return below_autograd(gate, up, activation);
  check_dense(kOp, "gate", gate);
  check_dense(kOp, "up", up);
  return GatedActivation::apply(gate, up, activation);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def("gated_activation(Tensor gate, Tensor up, str activation='silu') -> Tensor");
  m.def(
      "_gated_activation_backward(Tensor upstream, Tensor gate, Tensor up, str activation) -> "
      "(Tensor, Tensor)");
  implement<&activate<false>, &activate<true>>(m, kOp, torch::CppFunction(&differentiable));
  implement<&gradients<false>, &gradients<true>>(m, "_gated_activation_backward");
}

}  // namespace gpuops::ops::layers

std::optional<gpuops::ops::Gate> gpuops::ops::Gate::of(const std::any& meaning) {
  const auto* call = std::any_cast<layers::Call>(&meaning);
  if (call == nullptr) return std::nullopt;
  const auto& [kernel, p, groups] = *call;
  if (kernel.BACKWARD || kernel.ROTATION != 0 || p.gate.run_length != UINT32_MAX ||
      p.up.run_length != UINT32_MAX || p.gate.row_stride != p.up.row_stride) {
    return std::nullopt;
  }
  return Gate{.type = kernel.TYPE,
              .gelu = kernel.GELU,
              .rows = p.rows,
              .width = p.width,
              .row_bytes = p.gate.row_stride,
              .gate = p.gate.address,
              .up = p.up.address,
              .result = {p.results[0], uint64_t{p.rows} * p.width * item_bytes(kernel.TYPE)}};
}
