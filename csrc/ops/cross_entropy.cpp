// Checks, shapes and registration of the private forward and backward ops. The public ops, in
// cross_entropy_autograd.cpp, are compositions of these.
#include "ops/cross_entropy.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "bridge/resident.h"
#include "ops/resident.h"

namespace gpuops::ops::cross_entropy {
namespace {

using OutputTuple = std::tuple<Tensor, Tensor, Tensor, Tensor>;

bool is_finite_float(double value) {
  return std::isfinite(static_cast<float>(value));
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

// What the kernels need beyond `check_inputs`, which must also pass on fake tensors.
void check_memory(const Inputs& in, bool single_pass) {
  const Checker check(op_name(single_pass), "logits", in.logits);
  const int64_t classes = in.logits.size(-1);
  check.dimension("classes", classes);
  check.dimension("rows", in.target.numel());
  if (single_pass) {
    check.writable("logits", in.logits);
    check.disjoint("logits", in.logits, "weight", in.weight);
    check.disjoint("logits", in.logits, "normalizer", in.normalizer);
  }
  if (!in.target.is_cpu()) return;  // the kernel checks CUDA targets, to avoid a wait
  for (const int64_t target : read_indices(in.target)) {
    TORCH_CHECK_INDEX((target >= 0 && target < classes) || target == in.options.ignore_index,
                      check.op(), ": expected each target in [0, ", classes, ") or ignore_index (",
                      in.options.ignore_index, "), got ", target);
  }
}

template <bool kMeta>
OutputTuple forward(const Inputs& in, const std::optional<SinglePass>& single_pass) {
  check_inputs(in, single_pass.has_value());
  if (!kMeta) check_memory(in, single_pass.has_value());
  const auto empty = [&](c10::SymIntArrayRef sizes, at::ScalarType dtype) {
    return at::empty_symint(sizes, in.logits.options().dtype(dtype));
  };
  const c10::SymIntArrayRef rows = in.target.sym_sizes();
  const c10::SymInt none = 0;
  const Tensor loss =
      empty(in.options.reduction == "none" ? rows : c10::SymIntArrayRef(), at::kFloat);
  const Tensor state = empty({in.target.sym_numel(), kStateWords}, at::kInt);
  const Tensor lse = empty(in.stats ? rows : none, at::kFloat);
  const Tensor prediction = empty(in.stats ? rows : none, at::kLong);
  if (kMeta) return {loss, state, lse, prediction};

  const Tensor stats = in.stats ? empty({in.target.numel(), 2}, at::kInt) : Tensor();
  launch_loss(in, single_pass, loss, state, stats);
  if (in.stats) {
    lse.view(-1).copy_(stats.view(at::kFloat).select(1, 0));
    prediction.view(-1).copy_(stats.select(1, 1));
  }
  return {loss, state, lse, prediction};
}

template <bool kMeta>
OutputTuple forward_op(const Tensor& logits, GPUOPS_LOSS_PARAMETERS, bool stats) {
  return forward<kMeta>(GPUOPS_LOSS_INPUTS(stats), std::nullopt);
}

template <bool kMeta>
OutputTuple single_pass_op(const Tensor& logits, GPUOPS_LOSS_PARAMETERS,
                           std::optional<double> grad_scale, bool stats) {
  return forward<kMeta>(GPUOPS_LOSS_INPUTS(stats), SinglePass{grad_scale});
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
  Tensor gradient = bridge::empty_beside(logits, logits.sizes(), logits.scalar_type());
  launch_gradient(upstream, logits, state, or_undefined(weight), {smoothed, softcap, logit_scale},
                  gradient);
  return gradient;
}

OptionalTensor optional(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

template <class Op, class... Last>
Outputs call(const Op& op, const Inputs& in, Last... last) {
  const Options& o = in.options;
  return std::make_from_tuple<Outputs>(op.call(
      in.logits, in.target, optional(in.weight), o.ignore_index, o.reduction, o.label_smoothing,
      o.z_loss, o.softcap, o.logit_scale, optional(in.normalizer), last..., in.stats));
}

}  // namespace

const char* op_name(bool single_pass) {
  return single_pass ? "fused_cross_entropy_" : "fused_cross_entropy";
}

void check_inputs(const Inputs& in, bool single_pass) {
  const Checker check(op_name(single_pass), "logits", in.logits);
  check.floating("logits", in.logits);
  TORCH_CHECK(in.logits.dim() >= 1, check.op(),
              ": expected logits to have shape [..., classes], got a scalar");
  check.index("target", in.target);
  check.shape("target", in.target, in.logits.sym_sizes().slice(0, in.logits.dim() - 1));
  if (in.weight.defined()) {
    check.floating("weight", in.weight);
    check.shape("weight", in.weight, {in.logits.sym_size(-1)});
  }
  check_options(check.op(), in.options);
  if (in.normalizer.defined()) {
    TORCH_CHECK(in.options.reduction == "mean", check.op(),
                ": expected reduction to be 'mean' with a normalizer, got '", in.options.reduction,
                "'");
    check.dtype("normalizer", in.normalizer, at::kFloat);
    TORCH_CHECK(in.normalizer.sym_numel() == 1, check.op(),
                ": expected normalizer to have one element, got shape ", in.normalizer.sym_sizes());
  }
}

Outputs call_forward(const Inputs& inputs) {
  static const auto op = find_op<decltype(forward_op<false>)>("gpuops::_cross_entropy_forward");
  return call(op, inputs);
}

Outputs call_single_pass(const Inputs& inputs, std::optional<double> grad_scale) {
  static const auto op =
      find_op<decltype(single_pass_op<false>)>("gpuops::_cross_entropy_single_pass");
  return call(op, inputs, grad_scale);
}

Tensor call_backward(const Tensor& upstream, const Tensor& logits, const Tensor& state,
                     const Tensor& weight, const Transform& transform) {
  static const auto op = find_op<decltype(backward_op<false>)>("gpuops::_cross_entropy_backward");
  return op.call(upstream, logits, state, optional(weight), transform.smoothed, transform.softcap,
                 transform.logit_scale);
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def("_cross_entropy_forward(Tensor logits, " GPUOPS_LOSS_SCHEMA
        ", bool stats=False) -> (Tensor, Tensor, Tensor, Tensor)");
  m.def("_cross_entropy_single_pass(Tensor(a!) logits, " GPUOPS_LOSS_SCHEMA
        ", float? grad_scale=None, bool stats=False) -> (Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "_cross_entropy_backward(Tensor upstream, Tensor logits, Tensor state, Tensor? weight, "
      "bool smoothed, float? softcap, float logit_scale) -> Tensor");
  implement(m, "_cross_entropy_forward", &forward_op<false>, &forward_op<true>);
  implement(m, "_cross_entropy_single_pass", &single_pass_op<false>, &single_pass_op<true>);
  implement(m, "_cross_entropy_backward", &backward_op<false>, &backward_op<true>);
  m.impl("_cross_entropy_single_pass", c10::DispatchKey::ADInplaceOrView, bump_versions());
}

}  // namespace gpuops::ops::cross_entropy
