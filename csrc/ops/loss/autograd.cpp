// The public cross-entropy ops, and the rules for when the logits may be overwritten.
#include "ops/loss/autograd.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cmath>

#include "ops/registration.h"

namespace gpuops::ops::cross_entropy {
namespace {

using Results = std::vector<Tensor>;  // the loss, lse and prediction

Results solve(const Inputs& in, bool differentiated, std::optional<SinglePass> single_pass = {}) {
  Outputs out = differentiated ? Outputs() : call_forward(in, single_pass);
  const Tensor loss =
      differentiated ? CrossEntropy::apply(in.logits, in.target, in, &out, single_pass) : out.loss;
  return {loss, out.lse, out.prediction};
}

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

Results safe(Inputs in) {
  check_inputs(in, false);
  in.general = needs_general_kernel(in);
  const bool to_logits = needs_grad(op_name(false), in.logits);
  return solve(in, needs_grad(op_name(false), in.target) || to_logits);
}

Results single_pass(Inputs in, std::optional<double> grad_scale) {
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
  in.general = needs_general_kernel(in);
  if (!differentiated) return solve(in, false, SinglePass{grad_scale.value_or(1)});
  // The general kernel keeps no scale for each row, which a float16 gradient would need.
  if (saved_tensor_hooks_active() || (in.general && logits.scalar_type() == at::kHalf))
    return safe(in);
  if (producer_reads_logits(logits)) {
    // Its version check, if on, raises as for any overwrite. If off, it finds its values intact.
    Inputs copy = in;
    copy.logits = logits.clone();
    Results results = single_pass(copy, grad_scale);
    logits.unsafeGetTensorImpl()->bump_version();
    return results;
  }
  // Only float16 is narrow enough to lose what a different upstream gradient would need.
  return solve(in, true,
               logits.scalar_type() == at::kHalf ? SinglePass{grad_scale, true}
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

// In backward, whether the saved logits can take their gradient. If so, it marks them as changed.
bool may_overwrite(AutogradContext* context, const Tensor& logits, const Tensor& upstream) {
  const bool may = context->saved_data["private"].toBool() && !is_traced(upstream) &&
                   !is_traced(logits) && !torch::autograd::get_current_graph_task_keep_graph() &&
                   logits.is_non_overlapping_and_dense() && !logits.is_neg() &&
                   !logits._is_zerotensor() && is_sole_owner(logits);
  // If the launch is cut short, a second backward must not take what it left for the logits.
  if (may) logits.unsafeGetTensorImpl()->bump_version();
  return may;
}

// Raises in a single pass's second backward. Only the node may hold the last saved tensor.
variable_list saved_for_only_backward(AutogradContext* context) {
  TORCH_CHECK(!context->saved_data["used"].toBool(),
              "fused_cross_entropy_ allows one backward only, since that uses up the stored "
              "gradient; use fused_cross_entropy to go through the graph a second time");
  variable_list saved = context->get_saved_variables();
  context->saved_data["used"] = true;
  saved.back().unsafeGetTensorImpl()->bump_version();  // compiled autograd sets `used` on a copy
  return saved;
}

// False on the device, where comparing would take a wait. The kernel compares instead.
bool is_stored_for(const Tensor& upstream, const Tensor& state, const SinglePass& scale) {
  if (!scale.grad_scale || upstream.is_privateuseone()) return false;
  if (scale.guarded) return stored_scales(state).eq(upstream.reshape(-1)).all().item<bool>();
  const auto expected = static_cast<float>(*scale.grad_scale);
  return upstream.numel() == 1 ? upstream.item<float>() == expected
                               : upstream.eq(expected).all().item<bool>();
}

Tensor rescaled(AutogradContext* context, const Tensor& upstream) {
  const variable_list saved = saved_for_only_backward(context);
  const Tensor& stored = saved.front();
  const SinglePass scale{context->saved_data["grad_scale"].toOptional<double>(),
                         context->saved_data["guarded"].toBool()};
  if (stored.numel() == 0 || is_stored_for(upstream, saved.back(), scale)) return stored;
  if (context->saved_data["general"].toBool()) {
    launch_general_rescale(materialized(upstream), stored, scale.grad_scale.value_or(1));
  } else {
    launch_rescale(materialized(upstream), stored, saved.back());
  }
  return stored;
}

variable_list computed(AutogradContext* context, const Tensor& upstream,
                       std::array<bool, 2> wanted) {
  const variable_list saved = context->get_saved_variables();
  Inputs in{.logits = saved[0],
            .target = saved[1],
            .weight = saved[2],
            .options = Options::loaded(context->saved_data["options"]),
            .general = context->saved_data["general"].toBool()};
  const Outputs state{.state = saved[4], .denominator = saved[3]};
  if (wanted[1] || !may_overwrite(context, in.logits, upstream))
    return without_grad([&] { return call_backward(upstream, in, state, wanted); });
  in.target = materialized(in.target);
  in.weight = materialized(in.weight);
  launch_gradients(materialized(upstream), in, state, in.logits, {});
  return {in.logits};
}

}  // namespace

Tensor CrossEntropy::forward(AutogradContext* context, const Tensor& logits, const Tensor& target,
                             const Inputs& in, Outputs* outputs,
                             std::optional<SinglePass> single_pass) {
  *outputs = call_forward(in, single_pass);
  const bool reads_target = !single_pass && in.general;
  const bool reads_weight = reads_target || (!single_pass && in.options.label_smoothing > 0);
  // Saving a detached alias lets the caller's own tensor die, and shares its version counter.
  context->save_for_backward({logits.detach(), reads_target ? target.detach() : Tensor(),
                              reads_weight ? in.weight : Tensor(), outputs->denominator,
                              outputs->state});
  auto& data = context->saved_data;
  data["general"] = in.general;
  data["to_logits"] = logits.requires_grad();
  data["to_target"] = target.requires_grad();
  if (single_pass) {
    data["grad_scale"] = single_pass->grad_scale;
    data["guarded"] = single_pass->guarded;
    data["used"] = false;
  } else {
    data["options"] = in.options.saved();
    data["private"] = saves_privately(logits);
  }
  context->set_materialize_grads(false);
  return outputs->loss;
}

variable_list CrossEntropy::backward(AutogradContext* context, variable_list grads) {
  const Tensor& upstream = grads[0];
  variable_list results(5);
  if (!upstream.defined()) return results;
  auto& data = context->saved_data;
  const std::array wanted{data["to_logits"].toBool(), data["to_target"].toBool()};
  const variable_list found = data.count("used") > 0 ? variable_list{rescaled(context, upstream)}
                                                     : computed(context, upstream, wanted);
  for (size_t i = 0; i < found.size(); ++i) {
    if (wanted.at(i)) results[i] = without_second_derivative(found[i], upstream);
  }
  return results;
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
