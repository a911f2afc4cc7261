// The schema, the checks and the derivative of gated_delta_rule.
#include "ops/delta_rule/op.h"

#include <cmath>

#include "ops/autograd.h"
#include "ops/memory/op.h"
#include "ops/registration.h"
#include "ops/rows.h"

namespace gpuops::ops::delta_rule {
namespace {

constexpr const char* kOp = "gated_delta_rule";
constexpr int64_t kLargestHead = 512;
constexpr int64_t kMostHeads = 4096;

using Pair = std::tuple<Tensor, Tensor>;

std::array<c10::SymInt, 4> state_sizes(const Operands& inputs) {
  return {inputs.q.sym_size(0), inputs.v.sym_size(2), inputs.q.sym_size(3), inputs.v.sym_size(3)};
}

void check_state(const Checker& check, const char* name, const Tensor& state,
                 const Operands& inputs) {
  if (!state.defined()) return;
  check.dtype(name, state, at::kFloat);
  check.shape(name, state, state_sizes(inputs));
}

Problem checked(const Operands& inputs, std::optional<double> scale, bool normalizes) {
  const auto& [q, k, v, g, beta, state] = inputs;
  const Checker check(kOp, "q", q);
  check.floating("q", q);
  for (const auto& [name, tensor] : {std::pair("q", q), {"k", k}, {"v", v}}) {
    check.dtype(name, tensor, q.scalar_type());
    TORCH_CHECK(tensor.dim() == 4, kOp, ": expected ", name,
                " to have shape [batch, tokens, heads, dim], got ", tensor.sym_sizes());
    TORCH_SYM_CHECK(tensor.sym_size(3).sym_le(kLargestHead), kOp, ": expected ", name,
                    " to have a head size of at most ", kLargestHead, ", got ", tensor.sym_size(3));
  }
  check.shape("k", k, q.sym_sizes());
  check.shape("v", v, {q.sym_size(0), q.sym_size(1), v.sym_size(2), v.sym_size(3)});
  const c10::SymInt heads = q.sym_size(2);
  TORCH_CHECK(v.sym_size(2) == 0 || (heads != 0 && v.sym_size(2) % heads == 0), kOp,
              ": expected v to have a multiple of q's ", heads, " heads, got ", v.sym_size(2));
  TORCH_SYM_CHECK(v.sym_size(2).sym_le(kMostHeads), kOp, ": expected v to have at most ",
                  kMostHeads, " heads, got ", v.sym_size(2));
  for (const auto& [name, gate] : {std::pair("g", g), {"beta", beta}}) {
    check.floating(name, gate);
    check.shape(name, gate, v.sym_sizes().slice(0, 3));
  }
  check_state(check, "initial_state", state, inputs);
  TORCH_CHECK(std::isfinite(static_cast<float>(scale.value_or(1))), kOp,
              ": expected a finite scale, got ", scale.value_or(1));
  return {inputs, scale.value_or(NAN), normalizes};
}

// The usual scale needs real sizes.
Problem scaled(Problem problem) {
  if (std::isnan(problem.scale))
    problem.scale = 1 / std::sqrt(static_cast<double>(problem.q.size(3)));
  return problem;
}

bool is_empty(const Operands& inputs) {
  return inputs.q.numel() == 0 || inputs.v.numel() == 0;
}

void pass_on(const Tensor& to, const Tensor& from) {
  if (to.defined()) from.defined() ? to.copy_(readable(from)) : to.zero_();
}

// In ordinary memory, since torch's own functions come next.
Tensor empty_as(const Tensor& like) {
  return at::empty_symint(like.sym_sizes(), like.options());
}

template <bool kMeta>
Pair apply_rule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                const Tensor& beta, std::optional<double> scale, const OptionalTensor& state,
                bool normalizes) {
  const Problem problem = checked({q, k, v, g, beta, or_undefined(state)}, scale, normalizes);
  const Results results{empty_as(v),
                        at::empty_symint(state_sizes(problem), q.options().dtype(at::kFloat))};
  if (!kMeta && is_empty(problem)) {
    results.output.zero_();
    pass_on(results.state, problem.state);
  } else if (!kMeta) {
    launch_forward(scaled(problem), results);
  }
  return {results.output, results.state};
}

// Gives one for `state` only if there is one.
template <bool kMeta>
std::vector<Tensor> gradients(const Tensor& of_output, const OptionalTensor& of_state,
                              const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                              const Tensor& beta, std::optional<double> scale,
                              const OptionalTensor& state, bool normalizes) {
  const Problem problem = checked({q, k, v, g, beta, or_undefined(state)}, scale, normalizes);
  const Results upstream{of_output, or_undefined(of_state)};
  const Checker check(kOp, "q", q);
  check.dtype("the output's gradient", of_output, v.scalar_type());
  check.shape("the output's gradient", of_output, v.sym_sizes());
  check_state(check, "the state's gradient", upstream.state, problem);
  std::vector<Tensor> all = c10::fmap(at::TensorList{q, k, v, g, beta}, empty_as);
  const Tensor of_first = problem.state.defined() ? empty_as(problem.state) : Tensor();
  if (!kMeta && is_empty(problem)) {
    for (const Tensor& gradient : all) gradient.zero_();
    pass_on(of_first, upstream.state);
  } else if (!kMeta) {
    launch_backward(scaled(problem), upstream, {all[0], all[1], all[2], all[3], all[4], of_first});
  }
  if (of_first.defined()) all.push_back(of_first);
  return all;
}

Pair below_autograd(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                    const Tensor& beta, std::optional<double> scale, const OptionalTensor& state,
                    bool normalizes) {
  static const auto op = find_op<decltype(apply_rule<false>)>("gpuops::gated_delta_rule");
  const at::AutoDispatchBelowADInplaceOrView below;
  return op.call(q, k, v, g, beta, scale, state, normalizes);
}

// It saves only its inputs: backward takes the state through the tokens again.
struct GatedDeltaRule : torch::autograd::Function<GatedDeltaRule> {
  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k,
                               const Tensor& v, const Tensor& g, const Tensor& beta,
                               const OptionalTensor& state, std::optional<double> scale,
                               bool normalizes) {
    context->save_for_backward({q, k, v, g, beta, or_undefined(state)});
    context->saved_data["scale"] = scale;
    context->saved_data["normalizes"] = normalizes;
    context->set_materialize_grads(false);
    auto [output, last] = below_autograd(q, k, v, g, beta, scale, state, normalizes);
    return {output, last};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const auto op =
        find_op<decltype(gradients<false>)>("gpuops::_gated_delta_rule_backward");
    const variable_list saved = context->get_saved_variables();
    const Tensor of_output = grads[0].defined() ? grads[0] : empty_as(saved[2]).zero_();
    variable_list all = without_grad([&] {
      return op.call(of_output, or_none(grads[1]), saved[0], saved[1], saved[2], saved[3], saved[4],
                     context->saved_data["scale"].toOptional<double>(), or_none(saved[5]),
                     context->saved_data["normalizes"].toBool());
    });
    for (Tensor& gradient : all) {
      gradient = without_second_derivative(gradient, of_output);
      if (grads[1].defined()) gradient = without_second_derivative(gradient, grads[1]);
    }
    all.resize(8);
    return all;
  }
};

Pair differentiable(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                    const Tensor& beta, std::optional<double> scale, const OptionalTensor& state,
                    bool normalizes) {
  bool is_trained = false;
  for (const auto& [name, tensor] : {std::pair("q", q),
                                     {"k", k},
                                     {"v", v},
                                     {"g", g},
                                     {"beta", beta},
                                     {"initial_state", or_undefined(state)}}) {
    if (!tensor.defined()) continue;
    check_dense(kOp, name, tensor);
    is_trained |= needs_grad(kOp, tensor);
  }
  if (!is_trained) return below_autograd(q, k, v, g, beta, scale, state, normalizes);
  const variable_list results = GatedDeltaRule::apply(q, k, v, g, beta, state, scale, normalizes);
  return {results[0], results[1]};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, *, float? scale=None, "
      "Tensor? initial_state=None, bool normalize_qk=False) -> (Tensor, Tensor)");
  m.def(
      "_gated_delta_rule_backward(Tensor of_output, Tensor? of_state, Tensor q, Tensor k, "
      "Tensor v, Tensor g, Tensor beta, float? scale, Tensor? initial_state, bool normalize_qk) -> "
      "Tensor[]");
  implement<&apply_rule<false>, &apply_rule<true>>(m, kOp, torch::CppFunction(&differentiable));
  implement<&gradients<false>, &gradients<true>>(m, "_gated_delta_rule_backward");
}

}  // namespace gpuops::ops::delta_rule
