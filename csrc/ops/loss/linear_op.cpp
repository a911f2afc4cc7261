// Checks, shapes and registration of the private op that computes the loss and its gradients.
#include "ops/loss/linear_op.h"

#include <ATen/ops/empty.h>
#include "ops/checks.h"
#include "ops/registration.h"

namespace gpuops::ops::linear_cross_entropy {
namespace {

using cross_entropy::Inputs;
using ResultTuple = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

template <bool kMeta>
ResultTuple forward_op(const Tensor& input, const Tensor& head, const OptionalTensor& bias,
                       std::optional<int64_t> chunk_rows, Wanted wanted,
                       const OptionalTensor& given_upstream, GPUOPS_LOSS_PARAMETERS,
                       GPUOPS_LOSS_EXTRAS) {
  Problem problem{input, head, or_undefined(bias), GPUOPS_LOSS_INPUTS(Tensor()), chunk_rows};
  const Tensor upstream = or_undefined(given_upstream);
  check_problem(problem);
  const Checker check(kOp, "input", input);
  if (upstream.defined()) {
    check.dtype("upstream", upstream, at::kFloat);
    check.shape("upstream", upstream, target.sym_sizes());
  }

  const auto gradient = [&](size_t index, const Tensor& of) {
    const at::ScalarType dtype = defers_scale(problem, upstream) ? at::kFloat : input.scalar_type();
    return wanted.at(index) && of.defined()
               ? at::empty_symint(of.sym_sizes(), input.options().dtype(dtype))
               : at::empty({0}, input.options());
  };
  const cross_entropy::Outputs outputs = cross_entropy::empty_outputs(problem.loss);
  const Results results{outputs.loss,
                        outputs.lse,
                        outputs.prediction,
                        {gradient(0, input), gradient(1, head), gradient(2, problem.bias)},
                        at::empty({}, outputs.loss.options())};
  if (!kMeta) {
    check.dimension("features", head.size(1));
    cross_entropy::prepare(check, problem.loss, head.size(0));
    run_chunks(problem, {wanted[0], wanted[1], wanted[2] && bias.has_value()}, upstream, results);
  }
  return {results.loss,         results.lse,          results.prediction, results.gradients[0],
          results.gradients[1], results.gradients[2], results.factor};
}

}  // namespace

void check_problem(const Problem& problem) {
  const Tensor& input = problem.input;
  const Checker check(kOp, "input", input);
  check.floating("input", input);
  check.dtype("linear_weight", problem.head, input.scalar_type());
  TORCH_CHECK(input.dim() >= 1 && problem.head.dim() == 2, kOp,
              ": expected input to have shape [..., features] and linear_weight [classes, features]"
              ", got ",
              input.sym_sizes(), " and ", problem.head.sym_sizes());
  const c10::SymInt classes = problem.head.sym_size(0);
  check.shape("linear_weight", problem.head, {classes, input.sym_size(-1)});
  if (problem.bias.defined()) {
    check.dtype("linear_bias", problem.bias, input.scalar_type());
    check.shape("linear_bias", problem.bias, {classes});
  }
  TORCH_CHECK(problem.chunk_rows.value_or(1) >= 1, kOp,
              ": expected chunk_rows to be positive or None, got ", problem.chunk_rows.value_or(1));
  cross_entropy::check_loss_arguments(check, problem.loss,
                                      input.sym_sizes().slice(0, input.dim() - 1), classes);
}

Results call_forward(const Problem& problem, Wanted wanted, const Tensor& upstream) {
  static const auto op =
      find_op<decltype(forward_op<false>)>("gpuops::_linear_cross_entropy_forward");
  const Inputs& in = problem.loss;
  const auto [loss, lse, prediction, of_input, of_head, of_bias, factor] =
      op.call(problem.input, problem.head, or_none(problem.bias), problem.chunk_rows, wanted,
              or_none(upstream), GPUOPS_LOSS_ARGUMENTS(in), GPUOPS_LOSS_EXTRA_ARGUMENTS(in));
  return {loss, lse, prediction, {of_input, of_head, of_bias}, factor};
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "_linear_cross_entropy_forward(Tensor input, Tensor linear_weight, Tensor? linear_bias, "
      "int? chunk_rows, bool[3] wanted, Tensor? "
      "upstream, " GPUOPS_LOSS_SCHEMA GPUOPS_LOSS_EXTRAS_SCHEMA
      ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  implement(m, "_linear_cross_entropy_forward", &forward_op<false>, &forward_op<true>);
}

}  // namespace gpuops::ops::linear_cross_entropy
