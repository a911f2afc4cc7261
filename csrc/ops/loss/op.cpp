// Checks, shapes and registration of the private forward and backward ops. The public ops, in
// autograd.cpp, are compositions of these.
#include "ops/loss/op.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <cmath>

#include "interop/resident.h"
#include "ops/checks.h"
#include "ops/memory/op.h"
#include "ops/registration.h"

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

template <bool kMeta, bool kSinglePass>
std::vector<Tensor> forward(const Arguments& arguments) {
  Inputs in = inputs_from(arguments);
  std::optional<SinglePass> single_pass;
  if (kSinglePass)
    single_pass =
        SinglePass{arguments["grad_scale"].toOptional<double>(), arguments["guarded"].toBool()};
  check_inputs(in, kSinglePass);
  const Checker check(op_name(kSinglePass), "logits", in.logits);
  TORCH_CHECK(!in.target.is_floating_point(), check.op(), ": expected class numbers for a target");
  if (!kMeta) prepare(check, in, in.logits.size(-1));
  const Outputs out = empty_outputs(in);
  const at::TensorOptions words = in.logits.options().dtype(at::kInt);
  const Tensor state = at::empty_symint({in.target.sym_numel(), kStateWords}, words);
  if (kMeta) return {out.loss, state, out.lse, out.prediction};

  if (single_pass) check_overwritable(check, in);
  const Tensor stats = in.stats ? at::empty({in.target.numel(), 2}, words) : Tensor();
  launch_loss(in, single_pass, out.loss, state, stats);
  if (in.stats) unpack_stats(stats, out.lse, out.prediction);
  return {out.loss, state, out.lse, out.prediction};
}

template <bool kMeta>
Tensor backward_op(const Tensor& upstream, const Tensor& logits, const Tensor& state,
                   const OptionalTensor& weight, bool smoothed, std::optional<double> softcap,
                   double logit_scale) {
  if (kMeta) return at::empty_symint(logits.sym_sizes(), logits.options());
  const Checker check("fused_cross_entropy backward", "logits", logits);
  const int64_t rows = c10::multiply_integers(logits.sizes().slice(0, logits.dim() - 1));
  check.floating("logits", logits);
  check.dtype("state", state, at::kInt);
  check.shape("state", state, {rows, kStateWords});
  check.dtype("upstream", upstream, at::kFloat);
  if (upstream.dim() > 0) {
    check.shape("upstream", upstream, logits.sym_sizes().slice(0, logits.dim() - 1));
  }
  if (weight) check.shape("weight", *weight, {logits.size(-1)});
  Tensor gradient = interop::empty_beside(logits, logits.sizes(), logits.scalar_type());
  launch_gradient(upstream, logits, state, or_undefined(weight), {smoothed, softcap, logit_scale},
                  gradient);
  return gradient;
}

Outputs outputs_from(const std::vector<Tensor>& results) {
  return {results[0], results[1], results[2], results[3]};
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
          .stats = given.get("stats", false)};
}

Arguments arguments_of(const Inputs& in) {
  const Options& options = in.options;
  return {{{"logits", in.logits},
           {"target", in.target},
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
           {"stats", in.stats}}};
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

void check_overwritable(const Checker& check, const Inputs& in) {
  check.writable("logits", in.logits);
  check.disjoint("logits", in.logits, "weight", in.weight);
  check.disjoint("logits", in.logits, "normalizer", in.normalizer);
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

Outputs call_forward(const Inputs& in) {
  static const auto op = find_op("gpuops::_cross_entropy_forward");
  return outputs_from(arguments_of(in).pass_to(op));
}

Outputs call_single_pass(const Inputs& in, const SinglePass& single_pass) {
  static const auto op = find_op("gpuops::_cross_entropy_single_pass");
  return outputs_from(arguments_of(in).pass_to(
      op, {{"grad_scale", single_pass.grad_scale}, {"guarded", single_pass.guarded}}));
}

Tensor call_backward(const Tensor& upstream, const Tensor& logits, const Tensor& state,
                     const Tensor& weight, const Transform& transform) {
  static const auto op = find_op<decltype(backward_op<false>)>("gpuops::_cross_entropy_backward");
  return op.call(upstream, logits, state, or_none(weight), transform.smoothed, transform.softcap,
                 transform.logit_scale);
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  const std::string rest = "Tensor target, Tensor? weight=None, *, " + kOptionsSchema;
  m.def(schema("_cross_entropy_forward(Tensor logits, ", rest, kPrivateSchema,
               ") -> (Tensor, Tensor, Tensor, Tensor)"));
  m.def(schema("_cross_entropy_single_pass(Tensor(a!) logits, ", rest, ", float? grad_scale=None",
               kPrivateSchema, ", bool guarded=False) -> (Tensor, Tensor, Tensor, Tensor)"));
  m.def(
      "_cross_entropy_backward(Tensor upstream, Tensor logits, Tensor state, Tensor? weight, "
      "bool smoothed, float? softcap, float logit_scale) -> Tensor");
  implement<&forward<false, false>, &forward<true, false>>(m, "_cross_entropy_forward");
  implement<&forward<false, true>, &forward<true, true>>(m, "_cross_entropy_single_pass");
  implement<&backward_op<false>, &backward_op<true>>(m, "_cross_entropy_backward");
  m.impl("_cross_entropy_single_pass", c10::DispatchKey::ADInplaceOrView, bump_versions());
}

}  // namespace gpuops::ops::cross_entropy
