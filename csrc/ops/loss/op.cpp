// Checks, shapes and registration of the private forward and backward ops. The public ops, in
// autograd.cpp, are compositions of these.
#include "ops/loss/op.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>

#include <cmath>

#include "interop/resident.h"
#include "ops/checks.h"
#include "ops/loss/general_plan.h"
#include "ops/memory/op.h"
#include "ops/registration.h"
#include "ops/rows.h"

namespace gpuops::ops::cross_entropy {
namespace {

bool is_finite_float(double value) {
  return std::isfinite(static_cast<float>(value));
}

// As in torch's own ops, one may accompany the tensors of any device.
bool is_cpu_scalar(const Tensor& tensor) {
  return tensor.is_cpu() && tensor.dim() == 0;
}

void check_options(const char* op, const Options& options) {
  const std::string& reduction = options.reduction;
  TORCH_CHECK(reduction == "mean" || reduction == "sum" || reduction == "none", op,
              ": expected reduction to be 'mean', 'sum' or 'none', got '", reduction, "'");
  TORCH_CHECK(options.label_smoothing >= 0 && options.label_smoothing <= 1, op,
              ": expected label_smoothing between 0 and 1, got ", options.label_smoothing);
  TORCH_CHECK(options.z_loss >= 0 && is_finite_float(options.z_loss), op,
              ": expected z_loss to be finite and not negative, got ", options.z_loss);
  const double softcap = options.softcap.value_or(1);
  TORCH_CHECK(softcap > 1e-30 && softcap < 1e30, op,
              ": expected softcap to be positive and finite, or None, got ", softcap);
  TORCH_CHECK(is_finite_float(options.logit_scale), op, ": expected logit_scale to be finite, got ",
              options.logit_scale);
}

// Only the losses that are given logits take probabilities.
void check_target(const Checker& check, const Inputs& in, c10::SymIntArrayRef rows) {
  const Tensor& target = in.target;
  const bool has_logits = in.logits.defined();
  if (has_logits && target.is_floating_point() && target.dim() == in.logits.dim()) {
    check.floating("target", target);
    check.shape("target", target, in.logits.sym_sizes());
    TORCH_CHECK(in.options.ignore_index < 0, check.op(),
                ": expected no ignore_index with probabilities for a target, got ",
                in.options.ignore_index);
    TORCH_CHECK(!in.options.group.exists(), check.op(),
                ": expected class numbers for a target with a process_group, got probabilities");
    return;
  }
  check.tensor("target", target);
  const at::ScalarType type = target.scalar_type();
  TORCH_CHECK(type == at::kLong || type == at::kInt || type == at::kByte, check.op(),
              ": expected target to be int64 or int32, got ", dtype_name(type), "; uint8 works too",
              has_logits ? ", and so do probabilities with the shape of logits" : "");
  check.shape("target", target, rows);
}

void check_targets_on_host(const Checker& check, const Inputs& in) {
  Tensor distinct = in.target;  // an expanded target may be too large to copy
  for (int64_t d = 0; d < distinct.dim(); ++d) {
    if (distinct.stride(d) == 0 && distinct.size(d) > 1) distinct = distinct.narrow(d, 0, 1);
  }
  const int64_t total = in.slice.total;
  for (const int64_t target : read_indices(distinct)) {
    TORCH_CHECK_INDEX((target >= 0 && target < total) || target == in.options.ignore_index,
                      check.op(), ": expected each target in [0, ", total, ") or ignore_index (",
                      in.options.ignore_index, "), got ", target);
  }
}

// Of what backward needs to know of each row. It needs no target.
std::pair<c10::SymDimVector, at::ScalarType> state_layout(const Inputs& in) {
  c10::SymInt rows = 1;
  for (int64_t d = 0; d + 1 < in.logits.dim(); ++d) rows *= in.logits.sym_size(d);
  if (!in.general) return {{rows, kStateWords}, at::kInt};
  const bool has_state = in.logits.sym_size(-1) >= kLeastClassesWithState;
  return {{rows, has_state ? general_shader::STATE_FLOATS : 0}, at::kFloat};
}

void compute(const Inputs& in, const std::optional<SinglePass>& single_pass, const Outputs& out) {
  if (in.general && in.logits.numel() == 0) {
    out.loss.fill_(in.options.reduction == "mean" && !in.normalizer.defined() ? NAN : 0);
    out.lse.fill_(-INFINITY);
    out.prediction.fill_(-1);
    out.denominator.fill_(1);
    return;
  }
  const Tensor stats =
      in.stats ? at::empty({out.state.size(0), 2}, out.loss.options().dtype(at::kInt)) : Tensor();
  if (in.general) {
    launch_general_loss(in, single_pass ? single_pass->grad_scale : std::nullopt, out, stats);
  } else {
    launch_loss(in, single_pass, out.loss, out.state, stats);
  }
  if (in.stats) unpack_stats(stats, out.lse, out.prediction);
}

template <bool kMeta, bool kSinglePass>
std::vector<Tensor> forward(const Arguments& arguments) {
  Inputs in = inputs_from(arguments);
  check_inputs(in, kSinglePass);
  const Checker check(op_name(kSinglePass), "logits", in.logits);
  TORCH_CHECK(in.general || !in.target.is_floating_point(), check.op(),
              ": expected class numbers for a target");
  if (!kMeta) prepare(check, in, in.logits.size(-1));
  Outputs out = empty_outputs(in);
  const auto [state_sizes, state_type] = state_layout(in);
  out.state = at::empty_symint(state_sizes, out.loss.options().dtype(state_type));
  out.denominator = at::empty({in.general ? 1 : 0}, out.loss.options());
  std::optional<SinglePass> single_pass;
  if (!kMeta && kSinglePass) {
    single_pass = {arguments["grad_scale"].toOptional<double>(), arguments["guarded"].toBool()};
    check.writable("logits", in.logits);
    check.disjoint("logits", in.logits, "weight", in.weight);
    check.disjoint("logits", in.logits, "normalizer", in.normalizer);
    if (in.general) check.disjoint("logits", in.logits, "target", in.target);
  }
  if (!kMeta) compute(in, single_pass, out);
  return {out.loss, out.state, out.lse, out.prediction, out.denominator};
}

// The general kernel keeps the logits' order in memory, and so needs no transposed copy.
template <bool kMeta>
Tensor gradient_like(const Tensor& logits, bool general) {
  if (!general) return result_like<kMeta>(logits);
  if (kMeta) return at::empty_like(logits);
  const Tensor layout = at::empty_like(logits, logits.options().device(at::kMeta));
  const Tensor flat = interop::empty_beside(logits, {logits.numel()}, logits.scalar_type());
  flat.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides());
  return flat;
}

template <bool kMeta>
std::vector<Tensor> gradients(const Arguments& arguments) {
  const Inputs in = inputs_from(arguments);
  const Tensor upstream = arguments["upstream"].toTensor();
  const Outputs saved{.state = arguments["state"].toTensor(),
                      .denominator = arguments["denominator"].toTensor()};
  const auto wanted = arguments["wanted"].to<std::array<bool, 2>>();
  const Checker check("fused_cross_entropy backward", "logits", in.logits);
  check.floating("logits", in.logits);
  if (in.general) check_inputs(in, false);
  if (in.weight.defined()) check.shape("weight", in.weight, {in.logits.sym_size(-1)});
  check.dtype("upstream", upstream, at::kFloat);
  if (upstream.dim() > 0)
    check.shape("upstream", upstream, in.logits.sym_sizes().slice(0, in.logits.dim() - 1));
  const auto [state_sizes, state_type] = state_layout(in);
  check.dtype("state", saved.state, state_type);
  check.shape("state", saved.state, state_sizes);
  check.dtype("denominator", saved.denominator, at::kFloat);
  check.shape("denominator", saved.denominator, {in.general ? 1 : 0});

  const Tensor gradient = wanted[0] ? gradient_like<kMeta>(in.logits, in.general) : Tensor();
  // In ordinary memory, since autograd may cast it next.
  const Tensor target_gradient = wanted[1] ? at::empty_like(in.logits, at::kFloat) : Tensor();
  if (!kMeta) launch_gradients(upstream, in, saved, gradient, target_gradient);
  const auto or_empty = [&](const Tensor& tensor) {
    return tensor.defined() ? tensor : at::empty({0}, in.logits.options());
  };
  return {or_empty(gradient), or_empty(target_gradient)};
}

}  // namespace

c10::IValue Options::saved() const {
  return c10::ivalue::Tuple::create({ignore_index, reduction, label_smoothing, z_loss, softcap,
                                     logit_scale, group.name, group.rank, group.size});
}

Options Options::loaded(const c10::IValue& saved) {
  const c10::ArrayRef<c10::IValue> o = saved.toTupleRef().elements();
  return {o[0].toInt(),
          o[1].toStringRef(),
          o[2].toDouble(),
          o[3].toDouble(),
          o[4].toOptional<double>(),
          o[5].toDouble(),
          {o[6].toStringRef(), o[7].toInt(), o[8].toInt()}};
}

const char* op_name(bool single_pass) {
  return single_pass ? "fused_cross_entropy_" : "fused_cross_entropy";
}

Inputs inputs_from(const Arguments& given) {
  return {.logits = given.get("logits", Tensor()),
          .target = given.get("target", Tensor()),
          .weight = given.get("weight", Tensor()),
          .normalizer = given.get("normalizer", Tensor()),
          .options = {.ignore_index = given.get<int64_t>("ignore_index", -100),
                      .reduction = given.get<std::string>("reduction", "none"),
                      .label_smoothing = given.get("label_smoothing", 0.0),
                      .z_loss = given.get("z_loss", 0.0),
                      .softcap = given["softcap"].toOptional<double>(),
                      .logit_scale = given.get("logit_scale", 1.0),
                      .group = {given.get<std::string>("group", ""), given.get<int64_t>("rank", 0),
                                given.get<int64_t>("ranks", 1)}},
          .stats = given.get("stats", false),
          .general = given.get("general", false)};
}

Arguments arguments_of(const Inputs& in) {
  const Options& options = in.options;
  return {{{"logits", in.logits},
           {"target", or_none(in.target)},
           {"weight", or_none(in.weight)},
           {"normalizer", or_none(in.normalizer)},
           {"ignore_index", options.ignore_index},
           {"reduction", options.reduction},
           {"label_smoothing", options.label_smoothing},
           {"z_loss", options.z_loss},
           {"softcap", options.softcap},
           {"logit_scale", options.logit_scale},
           {"group", options.group.name},
           {"rank", options.group.rank},
           {"ranks", options.group.size},
           {"stats", in.stats},
           {"general", in.general}}};
}

Inputs without_gradients(Inputs in) {
  if (in.weight.defined()) in.weight = in.weight.detach();
  if (in.normalizer.defined()) in.normalizer = in.normalizer.detach().to(at::kFloat);
  return in;
}

void check_inputs(const Inputs& in, bool single_pass) {
  const Checker check(op_name(single_pass), "logits", in.logits);
  check.floating("logits", in.logits);
  TORCH_CHECK(in.logits.dim() >= 1, check.op(),
              ": expected logits to have shape [..., classes], got a scalar");
  check_loss_arguments(check, in, in.logits.sym_sizes().slice(0, in.logits.dim() - 1),
                       in.logits.sym_size(-1));
}

c10::SymIntArrayRef row_sizes(const Inputs& in) {
  return in.target.sym_sizes().slice(0, in.target.dim() - (in.target.is_floating_point() ? 1 : 0));
}

bool needs_general_kernel(const Inputs& in) {
  const Tensor& logits = in.logits;
  if (in.target.is_floating_point()) return true;
  return !in.options.group.exists() && logits.dim() >= 2 &&
         TORCH_GUARD_OR_FALSE(logits.sym_stride(-1).sym_gt(1)) &&
         TORCH_GUARD_OR_FALSE(logits.sym_stride(-2).sym_eq(1)) &&
         TORCH_GUARD_OR_FALSE(logits.sym_size(-1).sym_gt(1)) &&
         TORCH_GUARD_OR_FALSE(logits.sym_numel().sym_gt(0));
}

void check_loss_arguments(const Checker& check, const Inputs& in, c10::SymIntArrayRef rows,
                          const c10::SymInt& classes) {
  check_target(check, in, rows);
  if (in.weight.defined()) {
    check.floating("weight", in.weight);
    check.shape("weight", in.weight, {classes});
  }
  check_options(check.op(), in.options);
  if (in.normalizer.defined()) {
    TORCH_CHECK(in.options.reduction == "mean", check.op(),
                ": expected reduction to be 'mean' with a normalizer, got '", in.options.reduction,
                "'");
    const Checker own(check.op(), "normalizer", in.normalizer);
    (is_cpu_scalar(in.normalizer) ? own : check).dtype("normalizer", in.normalizer, at::kFloat);
    TORCH_CHECK(in.normalizer.sym_numel() == 1, check.op(),
                ": expected normalizer to have one element, got shape ", in.normalizer.sym_sizes());
  }
}

void prepare(const Checker& check, Inputs& in, int64_t classes) {
  // By value: a copy that does not wait would read pinned memory after the call has returned.
  if (in.normalizer.defined() && in.normalizer.device() != in.target.device()) {
    in.normalizer = at::full({}, in.normalizer.item(), in.target.options().dtype(at::kFloat));
  }
  in.slice = exchange_class_counts(check.op(), in.options.group, classes, in.target);
  check.dimension("classes", in.slice.total);
  check.dimension("rows", c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(row_sizes(in))));
  // The kernel checks CUDA targets, to avoid a wait.
  if (!in.target.is_cpu() || in.target.is_floating_point()) return;
  // Fetching an image's targets from video memory would take far longer than its loss.
  const bool is_far = interop::is_resident(in.target) && in.target.is_contiguous() &&
                      in.target.numel() > tuned("cross_entropy.host_targets", 1 << 16);
  if (!is_far || !in.logits.defined() || in.options.group.exists()) {
    check_targets_on_host(check, in);
    return;
  }
  try {
    check_targets_by_kernel(in);
  } catch (const c10::IndexError&) {
    check_targets_on_host(check, in);  // for its plainer message
    throw;
  }
}

Outputs empty_outputs(const Inputs& in) {
  const auto empty = [&](c10::SymIntArrayRef sizes, at::ScalarType dtype) {
    return at::empty_symint(sizes, in.target.options().dtype(dtype));
  };
  const c10::SymIntArrayRef rows = row_sizes(in);
  const c10::SymInt none = 0;
  return {.loss = empty(in.options.reduction == "none" ? rows : c10::SymIntArrayRef(), at::kFloat),
          .lse = empty(in.stats ? rows : none, at::kFloat),
          .prediction = empty(in.stats ? rows : none, at::kLong)};
}

void unpack_stats(const Tensor& stats, const Tensor& lse, const Tensor& prediction) {
  const int64_t floats = stats.size(1) - 1;
  lse.view({-1, floats}).copy_(stats.view(at::kFloat).narrow(1, 0, floats));
  prediction.view(-1).copy_(stats.select(1, floats));
}

Tensor stored_scales(const Tensor& state) {
  return state.view(at::kFloat).select(1, offsetof(shader::State, stored_scale) / 4);
}

Outputs call_forward(const Inputs& in, const std::optional<SinglePass>& single_pass) {
  static const auto reading = find_op("gpuops::_cross_entropy_forward");
  static const auto writing = find_op("gpuops::_cross_entropy_single_pass");
  const auto [grad_scale, guarded] = single_pass.value_or(SinglePass());
  const std::vector<Tensor> out = arguments_of(in).pass_to(
      single_pass ? writing : reading, {{"grad_scale", grad_scale}, {"guarded", guarded}});
  return {out[0], out[1], out[2], out[3], out[4]};
}

std::vector<Tensor> call_backward(const Tensor& upstream, const Inputs& in, const Outputs& saved,
                                  std::array<bool, 2> wanted) {
  static const auto op = find_op("gpuops::_cross_entropy_backward");
  return arguments_of(in).pass_to(op, {{"upstream", upstream},
                                       {"state", saved.state},
                                       {"denominator", saved.denominator},
                                       {"wanted", wanted}});
}

void launch_gradients(const Tensor& upstream, const Inputs& in, const Outputs& saved,
                      const Tensor& gradient, const Tensor& target_gradient) {
  if (in.logits.numel() == 0) return;
  if (in.general) {
    launch_general_gradients(upstream, in, saved, gradient, target_gradient);
  } else if (gradient.defined()) {
    launch_gradient(upstream, in.logits, saved.state, in.weight, in.options.transform(),
                    gradient.is_same(in.logits) ? Tensor() : gradient);
  }
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  const std::string rest = " target, Tensor? weight=None, *, " + kOptionsSchema + kPrivateSchema +
                           ", bool general=False";
  const char* results = ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)";
  m.def(schema("_cross_entropy_forward(Tensor logits, Tensor", rest, results));
  m.def(schema("_cross_entropy_single_pass(Tensor(a!) logits, Tensor", rest,
               ", float? grad_scale=None, bool guarded=False", results));
  m.def(
      schema("_cross_entropy_backward(Tensor upstream, Tensor state, Tensor denominator, "
             "bool[2] wanted, Tensor logits, Tensor?",
             rest, ") -> (Tensor, Tensor)"));
  implement<&forward<false, false>, &forward<true, false>>(m, "_cross_entropy_forward");
  implement<&forward<false, true>, &forward<true, true>>(m, "_cross_entropy_single_pass");
  implement<&gradients<false>, &gradients<true>>(m, "_cross_entropy_backward");
  m.impl("_cross_entropy_single_pass", c10::DispatchKey::ADInplaceOrView, bump_versions());
}

}  // namespace gpuops::ops::cross_entropy
