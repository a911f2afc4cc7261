// Checks, shapes and registration of the private op that computes the loss and its gradients.
#include "ops/loss/linear_op.h"

#include <ATen/ops/empty.h>
#include "ops/checks.h"
#include "ops/registration.h"

namespace gpuops::ops::linear_cross_entropy {
namespace {

template <bool kMeta>
std::vector<Tensor> forward(const Arguments& arguments) {
  Problem problem = problem_from(arguments);
  const Tensor& input = problem.input;
  const Tensor& head = problem.head;
  const Tensor upstream = arguments.get("upstream", Tensor());
  const auto wanted = arguments["wanted"].to<Wanted>();
  check_problem(problem);
  const Checker check(kOp, "input", input);
  if (upstream.defined()) {
    check.dtype("upstream", upstream, at::kFloat);
    check.shape("upstream", upstream, problem.loss.target.sym_sizes());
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
    run_chunks(problem, {wanted[0], wanted[1], wanted[2] && problem.bias.defined()}, upstream,
               results);
  }
  return {results.loss,         results.lse,          results.prediction, results.gradients[0],
          results.gradients[1], results.gradients[2], results.factor};
}

}  // namespace

Problem problem_from(const Arguments& given) {
  return {given["input"].toTensor(), given["linear_weight"].toTensor(),
          given.get("linear_bias", Tensor()), cross_entropy::inputs_from(given),
          given["chunk_rows"].toOptional<int64_t>()};
}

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
  static const auto op = find_op("gpuops::_linear_cross_entropy_forward");
  const std::vector<Tensor> out = cross_entropy::arguments_of(problem.loss)
                                      .pass_to(op, {{"input", problem.input},
                                                    {"linear_weight", problem.head},
                                                    {"linear_bias", or_none(problem.bias)},
                                                    {"chunk_rows", problem.chunk_rows},
                                                    {"wanted", wanted},
                                                    {"upstream", or_none(upstream)}});
  return {out[0], out[1], out[2], {out[3], out[4], out[5]}, out[6]};
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(schema(
      "_linear_cross_entropy_forward(Tensor input, Tensor linear_weight, Tensor? linear_bias, "
      "int? chunk_rows, bool[3] wanted, Tensor? upstream, Tensor target, Tensor? weight=None, *, ",
      cross_entropy::kOptionsSchema, cross_entropy::kPrivateSchema,
      ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"));
  implement<&forward<false>, &forward<true>>(m, "_linear_cross_entropy_forward");
}

}  // namespace gpuops::ops::linear_cross_entropy
