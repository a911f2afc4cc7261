// The private ops and the autograd node over general_cross_entropy.comp.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "interop/resident.h"
#include "ops/loss/autograd.h"
#include "ops/loss/general.h"
#include "ops/loss/general_plan.h"

namespace gpuops::ops::cross_entropy {
namespace {

// Of the logits and the target.
using Wanted = std::array<bool, 2>;

c10::SymDimVector state_sizes(const Inputs& in) {
  c10::SymInt rows = 1;
  for (const c10::SymInt& size : row_sizes(in)) rows *= size;
  const bool has_state = in.logits.sym_size(-1) >= kLeastClassesWithState;
  return {rows, has_state ? general_shader::STATE_FLOATS : 0};
}

template <bool kMeta, bool kSinglePass>
std::vector<Tensor> forward(const Arguments& arguments) {
  Inputs in = inputs_from(arguments);
  check_inputs(in, kSinglePass);
  const Checker check(op_name(kSinglePass), "logits", in.logits);
  if (!kMeta) prepare(check, in, in.logits.size(-1));
  const Outputs out = empty_outputs(in);
  const GeneralState state{at::empty_symint(state_sizes(in), out.loss.options()),
                           at::empty({}, out.loss.options())};
  std::vector<Tensor> results{out.loss, state.rows, out.lse, out.prediction, state.denominator};
  if (kMeta) return results;
  if (in.logits.numel() == 0) {
    out.loss.fill_(in.options.reduction == "mean" && !in.normalizer.defined() ? NAN : 0);
    out.lse.fill_(-INFINITY);
    out.prediction.fill_(-1);
    state.denominator.fill_(1);
    return results;
  }
  if (kSinglePass) {
    check_overwritable(check, in);
    check.disjoint("logits", in.logits, "target", in.target);
  }
  const Tensor stats =
      in.stats ? at::empty({state.rows.size(0), 2}, out.loss.options().dtype(at::kInt)) : Tensor();
  launch_general_loss(in, arguments["grad_scale"].toOptional<double>(), out.loss, state, stats);
  if (in.stats) unpack_stats(stats, out.lse, out.prediction);
  return results;
}

// With the logits' order in memory, so that a gradient needs no transposed copy either.
template <bool kMeta>
Tensor gradient_like(const Tensor& logits, at::ScalarType dtype) {
  if (kMeta) return at::empty_like(logits, dtype);
  const Tensor layout = at::empty_like(logits, logits.options().device(at::kMeta));
  const Tensor flat = interop::empty_beside(logits, {logits.numel()}, dtype);
  flat.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides());
  return flat;
}

template <bool kMeta>
std::vector<Tensor> gradients(const Arguments& arguments) {
  const Inputs in = inputs_from(arguments);
  const Tensor upstream = arguments["upstream"].toTensor();
  const GeneralState state{arguments["state"].toTensor(), arguments["denominator"].toTensor()};
  const auto wanted = arguments["wanted"].to<Wanted>();
  check_inputs(in, false);
  const Checker check("fused_cross_entropy backward", "logits", in.logits);
  check.dtype("upstream", upstream, at::kFloat);
  if (upstream.dim() > 0) check.shape("upstream", upstream, row_sizes(in));
  check.dtype("state", state.rows, at::kFloat);
  check.shape("state", state.rows, state_sizes(in));
  check.dtype("denominator", state.denominator, at::kFloat);
  check.shape("denominator", state.denominator, {});

  const Tensor gradient =
      wanted[0] ? gradient_like<kMeta>(in.logits, in.logits.scalar_type()) : Tensor();
  // In ordinary memory, since autograd may cast it next.
  const Tensor target_gradient = wanted[1] ? at::empty_like(in.logits, at::kFloat) : Tensor();
  if (!kMeta && in.logits.numel() > 0)
    launch_general_gradients(upstream, in, state, gradient, target_gradient);
  const auto or_empty = [&](const Tensor& tensor) {
    return tensor.defined() ? tensor : at::empty({0}, in.logits.options());
  };
  return {or_empty(gradient), or_empty(target_gradient)};
}

Tensor stored_gradient(const Tensor& upstream, const Tensor& stored, double grad_scale) {
  if (stored.numel() > 0 && !is_known_to_equal(upstream, grad_scale))
    launch_general_rescale(materialized(upstream), stored, grad_scale);
  return stored;
}

}  // namespace

bool needs_general_kernel(const Inputs& in) {
  const Tensor& logits = in.logits;
  if (in.target.is_floating_point()) return true;
  return !in.options.group.exists() && logits.dim() >= 2 &&
         TORCH_GUARD_OR_FALSE(logits.sym_stride(-1).sym_gt(1)) &&
         TORCH_GUARD_OR_FALSE(logits.sym_stride(-2).sym_eq(1)) &&
         TORCH_GUARD_OR_FALSE(logits.sym_size(-1).sym_gt(1)) &&
         TORCH_GUARD_OR_FALSE(logits.sym_numel().sym_gt(0));
}

Outputs call_general(const Inputs& in, std::optional<double> grad_scale, GeneralState* state) {
  static const auto reading = find_op("gpuops::_general_cross_entropy");
  static const auto writing = find_op("gpuops::_general_cross_entropy_single_pass");
  const std::vector<Tensor> results =
      arguments_of(in).pass_to(grad_scale ? writing : reading, {{"grad_scale", grad_scale}});
  if (state != nullptr) *state = {results[1], results[4]};
  return {results[0], results[1], results[2], results[3]};
}

Tensor GeneralCrossEntropy::forward(AutogradContext* context, const Tensor& logits,
                                    const Tensor& target, const Inputs& in, Outputs* outputs,
                                    std::optional<double> grad_scale) {
  GeneralState state;
  *outputs = call_general(in, grad_scale, &state);
  // Saving a detached alias lets the caller's own tensor die, and shares its version counter.
  context->save_for_backward({logits.detach(), grad_scale ? Tensor() : target.detach(),
                              grad_scale ? Tensor() : in.weight, state.rows, state.denominator});
  context->saved_data["options"] = in.options.saved();
  context->saved_data["grad_scale"] = grad_scale;
  context->saved_data["to_logits"] = logits.requires_grad();
  context->saved_data["to_target"] = target.requires_grad();
  context->saved_data["private"] = saves_privately(logits);
  context->saved_data["used"] = false;
  context->set_materialize_grads(false);
  return outputs->loss;
}

variable_list GeneralCrossEntropy::backward(AutogradContext* context, variable_list grads) {
  const Tensor& upstream = grads[0];
  variable_list results(5);
  if (!upstream.defined()) return results;
  const auto grad_scale = context->saved_data["grad_scale"].toOptional<double>();
  const variable_list saved =
      grad_scale ? saved_for_only_backward(context) : context->get_saved_variables();
  const Tensor& logits = saved[0];
  const GeneralState state{saved[3], saved[4]};
  const Wanted wanted{context->saved_data["to_logits"].toBool(),
                      context->saved_data["to_target"].toBool()};
  if (grad_scale) {
    results[0] = stored_gradient(upstream, logits, *grad_scale);
  } else if (Inputs in{
                 logits, saved[1], saved[2], {}, Options::loaded(context->saved_data["options"])};
             !wanted[1] && may_overwrite(context, logits, upstream)) {
    in.target = materialized(in.target);
    in.weight = materialized(in.weight);
    if (logits.numel() > 0) launch_general_gradients(materialized(upstream), in, state, logits, {});
    results[0] = logits;
  } else {
    static const auto op = find_op("gpuops::_general_cross_entropy_backward");
    const at::NoGradGuard no_grad;
    const std::vector<Tensor> found =
        arguments_of(in).pass_to(op, {{"upstream", upstream},
                                      {"state", state.rows},
                                      {"denominator", state.denominator},
                                      {"wanted", wanted}});
    std::ranges::copy(found, results.begin());
  }
  for (size_t i = 0; i < wanted.size(); ++i)
    results[i] = wanted.at(i) ? without_second_derivative(results[i], upstream) : Tensor();
  return results;
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  const std::string rest = "Tensor target, Tensor? weight=None, *, " + kOptionsSchema;
  const char* results = ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)";
  m.def(schema("_general_cross_entropy(Tensor logits, ", rest, ", bool stats=False", results));
  m.def(schema("_general_cross_entropy_single_pass(Tensor(a!) logits, ", rest,
               ", bool stats=False, float grad_scale=1.", results));
  m.def(
      schema("_general_cross_entropy_backward(Tensor upstream, Tensor state, Tensor denominator, "
             "bool[2] wanted, Tensor logits, ",
             rest, ") -> (Tensor, Tensor)"));
  implement<&forward<false, false>, &forward<true, false>>(m, "_general_cross_entropy");
  implement<&forward<false, true>, &forward<true, true>>(m, "_general_cross_entropy_single_pass");
  implement<&gradients<false>, &gradients<true>>(m, "_general_cross_entropy_backward");
  m.impl("_general_cross_entropy_single_pass", c10::DispatchKey::ADInplaceOrView, bump_versions());
}

}  // namespace gpuops::ops::cross_entropy
