// The public cross-entropy ops, and the rules for when the logits may be overwritten.
#include "ops/loss/autograd.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cmath>

#include "ops/loss/general.h"
#include "ops/registration.h"

namespace gpuops::ops::cross_entropy {
namespace {

using Results = std::vector<Tensor>;  // the loss, lse and prediction

Results results_of(const Outputs& outputs) {
  return {outputs.loss, outputs.lse, outputs.prediction};
}

// The loss is the node's only output, since compiled autograd refuses any that has no gradient.
template <class Node, class... Scale>
Results differentiably(const Inputs& in, Scale... scale) {
  Outputs outputs;
  const Tensor loss = Node::apply(in.logits, in, &outputs, scale...);
  return {loss, outputs.lse, outputs.prediction};
}

Results general(const Inputs& in, std::optional<double> grad_scale) {
  Outputs outputs;
  const Tensor loss = GeneralCrossEntropy::apply(in.logits, in.target, in, &outputs, grad_scale);
  return {loss, outputs.lse, outputs.prediction};
}

// Forward leaves the gradient in the logits. Backward only scales it, if it must.
struct SinglePassCrossEntropy : torch::autograd::Function<SinglePassCrossEntropy> {
  static Tensor forward(AutogradContext* context, const Tensor& logits, const Inputs& in,
                        Outputs* outputs, SinglePass scale) {
    *outputs = call_single_pass(in, scale);
    context->save_for_backward({logits.detach(), outputs->state});
    context->saved_data["grad_scale"] = scale.grad_scale;
    context->saved_data["guarded"] = scale.guarded;
    context->saved_data["used"] = false;
    context->set_materialize_grads(false);
    return outputs->loss;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const Tensor& upstream = grads[0];
    if (!upstream.defined()) return variable_list(4);
    const variable_list saved = saved_for_only_backward(context);
    const Tensor& state = saved[1];
    const SinglePass scale{context->saved_data["grad_scale"].toOptional<double>(),
                           context->saved_data["guarded"].toBool()};
    if (!is_stored_for(upstream, state, scale)) {
      launch_rescale(materialized(upstream), saved[0], state);
    }
    return {without_second_derivative(saved[0], upstream), Tensor(), Tensor(), Tensor()};
  }

  static bool is_stored_for(const Tensor& upstream, const Tensor& state, const SinglePass& scale) {
    if (!scale.grad_scale) return false;
    if (!scale.guarded) return is_known_to_equal(upstream, *scale.grad_scale);
    return !upstream.is_privateuseone() &&
           stored_scales(state).eq(upstream.reshape(-1)).all().item<bool>();
  }
};

const at::TensorBase& base_of(const Tensor& tensor) {
  return tensor.is_view() ? tensor._base() : static_cast<const at::TensorBase&>(tensor);
}

bool is_leaf_that_requires_grad(const at::TensorBase& tensor) {
  // Not requires_grad(), which a view made under no_grad inherits from its base.
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->requires_grad_ && tensor.is_leaf();
}

// These ops read their own result in backward. If saved-tensor hooks were active when one ran, its
// version check is off, and nothing that C++ can see says so.
bool producer_reads_logits(const Tensor& logits) {
  constexpr std::array<std::string_view, 12> kNodes{
      "TanhBackward",    "SigmoidBackward", "ExpBackward",        "Expm1Backward",
      "ReluBackward",    "SqrtBackward",    "RsqrtBackward",      "ReciprocalBackward",
      "SoftmaxBackward", "TanBackward",     "LogSoftmaxBackward", "LogsumexpBackward"};
  const auto& producer = base_of(logits).grad_fn();
  if (!producer) return false;
  const std::string name = producer->name();
  return std::ranges::any_of(kNodes, [&](std::string_view node) { return name.starts_with(node); });
}

Results safe(const Inputs& in) {
  check_inputs(in, false);
  const bool to_logits = needs_grad(op_name(false), in.logits);
  const bool differentiated = needs_grad(op_name(false), in.target) || to_logits;
  if (needs_general_kernel(in))
    return differentiated ? general(in, std::nullopt) : results_of(call_general(in, std::nullopt));
  return differentiated ? differentiably<CrossEntropy>(in) : results_of(call_forward(in));
}

Results single_pass(const Inputs& in, std::optional<double> grad_scale) {
  check_inputs(in, true);
  const Tensor& logits = in.logits;
  TORCH_CHECK(std::isnormal(static_cast<float>(grad_scale.value_or(1))),
              "fused_cross_entropy_: expected grad_scale to be finite and not 0, got ",
              grad_scale.value_or(1));
  const bool differentiated = needs_grad(op_name(true), logits);
  // A tracer presents any input that requires grad as a leaf; the safe form harms none.
  if (differentiated && is_traced(logits)) return safe(in);
  TORCH_CHECK(!is_leaf_that_requires_grad(logits) && !is_leaf_that_requires_grad(base_of(logits)),
              "fused_cross_entropy_: expected logits that may be overwritten, got a leaf that "
              "requires grad, or a view of one; use fused_cross_entropy, or pass a clone");
  // The target's gradient needs the logits.
  if (needs_grad(op_name(true), in.target)) return safe(in);
  const bool is_general = needs_general_kernel(in);
  if (!differentiated) {
    return results_of(is_general ? call_general(in, grad_scale.value_or(1))
                                 : call_single_pass(in, {grad_scale.value_or(1)}));
  }
  // The general kernel keeps no scale for each row, which a float16 gradient would need.
  if (saved_tensor_hooks_active() || (is_general && logits.scalar_type() == at::kHalf))
    return safe(in);
  if (producer_reads_logits(logits)) {
    // Its version check, if on, raises as for any overwrite. If off, it finds its values intact.
    Inputs copy = in;
    copy.logits = logits.clone();
    Results results = single_pass(copy, grad_scale);
    logits.unsafeGetTensorImpl()->bump_version();
    return results;
  }
  if (is_general) return general(in, grad_scale.value_or(1));
  // Only float16 is narrow enough to lose what a different upstream gradient would need.
  return differentiably<SinglePassCrossEntropy>(in, logits.scalar_type() == at::kHalf
                                                        ? SinglePass{grad_scale, true}
                                                        : SinglePass{grad_scale.value_or(1)});
}

// Whether the target's shape fits logits whose classes are in dimension `d`.
bool fits_classes_in(const Inputs& in, int64_t d) {
  c10::SymDimVector sizes(in.logits.sym_sizes());
  if (!in.target.is_floating_point()) sizes.erase(sizes.begin() + d);
  return std::ranges::equal(sizes, in.target.sym_sizes(), [](const auto& a, const auto& b) {
    return TORCH_STATICALLY_KNOWN_TRUE(a.sym_eq(b));
  });
}

Inputs with_classes_last(const Arguments& arguments, bool single_pass) {
  Inputs in = without_gradients(inputs_from(arguments));
  const Checker check(op_name(single_pass), "logits", in.logits);
  check.tensor("target", in.target);
  const int64_t dims = in.logits.dim();
  const auto class_dim = arguments["class_dim"].toOptional<int64_t>();
  // torch reads a vector as one row, though its classes are dimension 1 otherwise.
  const int64_t d = dims == 1 && class_dim == 1 ? 0 : class_dim.value_or(-1);
  TORCH_CHECK_INDEX(dims == 0 || (d >= -dims && d < dims), check.op(), ": expected class_dim from ",
                    -dims, " to ", dims - 1, ", got ", d);
  if (dims > 2 && d != 1 && d != 1 - dims && fits_classes_in(in, 1)) {
    TORCH_CHECK(fits_classes_in(in, d < 0 ? d + dims : d), check.op(),
                ": expected target to have "
                "the shape of logits without dimension ",
                d, ", got ", in.target.sym_sizes(), " for ", in.logits.sym_sizes(),
                "; pass class_dim=1 to read [N, C, ...] as torch does");
    if (!class_dim) {
      TORCH_WARN_ONCE(
          check.op(),
          ": the classes are taken to be the last dimension of the logits, but torch would take "
          "dimension 1, and the shapes fit both; pass class_dim=-1 or class_dim=1");
    }
  }
  if (dims == 0 || d == -1 || d == dims - 1) return in;
  if (in.target.is_floating_point() && in.target.dim() == dims) {
    check.shape("target", in.target, in.logits.sym_sizes());
    in.target = in.target.movedim(d, -1);
  }
  in.logits = in.logits.movedim(d, -1);
  return in;
}

Results safe_op(const Arguments& arguments) {
  return safe(with_classes_last(arguments, false));
}

Results single_pass_op(const Arguments& arguments) {
  return single_pass(with_classes_last(arguments, true),
                     arguments["grad_scale"].toOptional<double>());
}

}  // namespace

bool may_overwrite(AutogradContext* context, const Tensor& logits, const Tensor& upstream) {
  const bool may = context->saved_data["private"].toBool() && !is_traced(upstream) &&
                   !is_traced(logits) && !torch::autograd::get_current_graph_task_keep_graph() &&
                   logits.is_non_overlapping_and_dense() && !logits.is_neg() &&
                   !logits._is_zerotensor() && is_sole_owner(logits);
  // If the launch is cut short, a second backward must not take what it left for the logits.
  if (may) logits.unsafeGetTensorImpl()->bump_version();
  return may;
}

variable_list saved_for_only_backward(AutogradContext* context) {
  TORCH_CHECK(!context->saved_data["used"].toBool(),
              "fused_cross_entropy_ allows one backward only, since that uses up the stored "
              "gradient; use fused_cross_entropy to go through the graph a second time");
  variable_list saved = context->get_saved_variables();
  context->saved_data["used"] = true;
  saved.back().unsafeGetTensorImpl()->bump_version();  // compiled autograd sets `used` on a copy
  return saved;
}

bool is_known_to_equal(const Tensor& upstream, double scale) {
  if (upstream.is_privateuseone()) return false;
  const auto expected = static_cast<float>(scale);
  return upstream.numel() == 1 ? upstream.item<float>() == expected
                               : upstream.eq(expected).all().item<bool>();
}

Tensor CrossEntropy::forward(AutogradContext* context, const Tensor& logits, const Inputs& in,
                             Outputs* outputs) {
  *outputs = call_forward(in);
  const Transform transform = in.options.transform();
  // Saving a detached alias lets the caller's own tensor die, and shares its version counter.
  context->save_for_backward(
      {logits.detach(), outputs->state, transform.smoothed ? in.weight : Tensor()});
  context->saved_data["smoothed"] = transform.smoothed;
  context->saved_data["softcap"] = transform.softcap;
  context->saved_data["logit_scale"] = transform.logit_scale;
  context->saved_data["private"] = saves_privately(logits);
  context->set_materialize_grads(false);
  return outputs->loss;
}

variable_list CrossEntropy::backward(AutogradContext* context, variable_list grads) {
  const Tensor& upstream = grads[0];
  if (!upstream.defined()) return variable_list(3);
  const variable_list saved = context->get_saved_variables();
  const Tensor& logits = saved[0];
  const Transform transform{context->saved_data["smoothed"].toBool(),
                            context->saved_data["softcap"].toOptional<double>(),
                            context->saved_data["logit_scale"].toDouble()};
  Tensor gradient = logits;
  if (may_overwrite(context, logits, upstream)) {
    launch_gradient(materialized(upstream), logits, saved[1], materialized(saved[2]), transform,
                    {});
  } else {
    const at::NoGradGuard no_grad;
    gradient = call_backward(upstream, logits, saved[1], saved[2], transform);
  }
  return {without_second_derivative(gradient, upstream), Tensor(), Tensor()};
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  const std::string safe =
      "(Tensor logits, Tensor target, Tensor? weight=None, *, " + kOptionsSchema;
  const std::string in_place = "(Tensor(a!) logits, Tensor target, Tensor? weight=None, *, " +
                               kOptionsSchema + ", float? grad_scale=None";
  const std::string class_dim = ", int? class_dim=None";
  m.def(schema("fused_cross_entropy", safe, class_dim, ") -> Tensor"), kernel_of<&safe_op>());
  m.def(schema("fused_cross_entropy_", in_place, class_dim, ") -> Tensor"),
        kernel_of<&single_pass_op>());
  // Saved modules name these two, so their schemas are as fixed as the public ones.
  const std::string with_stats = kPrivateSchema + class_dim + ") -> (Tensor, Tensor, Tensor)";
  m.def(schema("_fused_cross_entropy_stats", safe, with_stats), kernel_of<&safe_op>());
  m.def(schema("_fused_cross_entropy_stats_", in_place, with_stats), kernel_of<&single_pass_op>());
  // Under inference_mode these come before the decomposition, and so would torch's fallback.
  for (const char* name : {"fused_cross_entropy_", "_fused_cross_entropy_stats_"}) {
    for (const auto key : {c10::DispatchKey::ZeroTensor, c10::DispatchKey::Negative}) {
      m.impl(name, key, torch::CppFunction::makeFallthrough());
    }
  }
}

}  // namespace gpuops::ops::cross_entropy
