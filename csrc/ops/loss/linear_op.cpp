// Checks, shapes and registration of the private op that computes the loss and its gradients.
#include "ops/loss/linear_op.h"

#include <ATen/ops/empty.h>
#include "ops/checks.h"
#include "ops/registration.h"

namespace gpuops::ops::linear_cross_entropy {
namespace {

cross_entropy::Outputs empty_outputs(const Problem& problem) {
  cross_entropy::Outputs outputs = cross_entropy::empty_outputs(problem.loss);
  if (problem.criterion != Criterion::LogProbs) return outputs;
  TORCH_CHECK(problem.loss.stats && problem.loss.options.reduction == "none", problem.op(),
              ": expected stats and no reduction");
  for (Tensor* output : {&outputs.loss, &outputs.lse}) {
    c10::SymDimVector pairs(problem.loss.target.sym_sizes());
    pairs.emplace_back(2);
    *output = at::empty_symint(pairs, output->options());
  }
  return outputs;
}

void check_teacher(const Checker& check, const Problem& problem) {
  const auto& [input, head, beta] = problem.teacher;
  check.floating("teacher_input", input);
  check.dtype("teacher_weight", head, input.scalar_type());
  TORCH_CHECK(input.dim() >= 1, check.op(),
              ": expected teacher_input to have shape [..., features], got a scalar");
  c10::SymDimVector sizes(problem.input.sym_sizes());
  sizes.back() = input.sym_size(-1);
  check.shape("teacher_input", input, sizes);
  check.shape("teacher_weight", head, {problem.head.sym_size(0), input.sym_size(-1)});
  TORCH_SYM_CHECK(head.sym_size(0).sym_gt(0), check.op(),
                  ": expected at least one class, got none");
  TORCH_CHECK(beta >= 0 && beta <= 1, check.op(), ": expected beta between 0 and 1, got ", beta);
}

template <bool kMeta>
std::vector<Tensor> forward(const Arguments& arguments) {
  Problem problem = problem_from(arguments);
  const Tensor& input = problem.input;
  const Tensor& head = problem.head;
  const Tensor upstream = arguments.get("upstream", Tensor());
  const auto wanted = arguments["wanted"].to<Wanted>();
  check_problem(problem);
  TORCH_CHECK(!wanted[1] || problem.packed_head.empty(), problem.op(),
              ": a packed head gets no gradient");
  const Checker check(problem.op(), "input", input);
  const cross_entropy::Outputs outputs = empty_outputs(problem);
  if (upstream.defined()) {
    check.dtype("upstream", upstream, at::kFloat);
    check.shape("upstream", upstream, outputs.loss.sym_sizes());
  }

  const auto gradient = [&](size_t index, const Tensor& of) {
    const at::ScalarType dtype = defers_scale(problem, upstream) ? at::kFloat : input.scalar_type();
    return wanted.at(index) && of.defined()
               ? at::empty_symint(of.sym_sizes(), input.options().dtype(dtype))
               : at::empty({0}, input.options());
  };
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
  return {given["input"].toTensor(),
          given["linear_weight"].toTensor(),
          given.get("linear_bias", Tensor()),
          cross_entropy::inputs_from(given),
          given["chunk_rows"].toOptional<int64_t>(),
          static_cast<Criterion>(given.get<int64_t>("criterion", 0)),
          {given.get("teacher_input", Tensor()), given.get("teacher_weight", Tensor()),
           given.get("beta", 0.0)},
          given.get("packed_head", std::vector<Tensor>()),
          given.get("head_format", std::string())};
}

std::optional<product::Packed> packed_head_of(const Problem& problem) {
  if (problem.packed_head.empty()) return std::nullopt;
  const Checker check(problem.op(), "input", problem.input);
  auto head = product::Format::named(problem.head_format)
                  .describe(check, problem.packed_head, problem.head.sym_size(1));
  check.shape("linear_weight", problem.head, {head.terms[0].sym_size(0), head.columns});
  return head;
}

void check_problem(const Problem& problem) {
  const Tensor& input = problem.input;
  const Checker check(problem.op(), "input", input);
  check.floating("input", input);
  check.dtype("linear_weight", problem.head, input.scalar_type());
  TORCH_CHECK(input.dim() >= 1 && problem.head.dim() == 2, check.op(),
              ": expected input to have shape [..., features] and linear_weight [classes, features]"
              ", got ",
              input.sym_sizes(), " and ", problem.head.sym_sizes());
  const c10::SymInt classes = problem.head.sym_size(0);
  check.shape("linear_weight", problem.head, {classes, input.sym_size(-1)});
  packed_head_of(problem);
  if (problem.bias.defined()) {
    check.dtype("linear_bias", problem.bias, input.scalar_type());
    check.shape("linear_bias", problem.bias, {classes});
  }
  TORCH_CHECK(problem.chunk_rows.value_or(1) >= 1, check.op(),
              ": expected chunk_rows to be positive or None, got ", problem.chunk_rows.value_or(1));
  cross_entropy::check_loss_arguments(check, problem.loss,
                                      input.sym_sizes().slice(0, input.dim() - 1), classes);
  if (problem.criterion == Criterion::Distillation) check_teacher(check, problem);
}

Results call_forward(const Problem& problem, Wanted wanted, const Tensor& upstream) {
  static const auto op = find_op("gpuops::_linear_cross_entropy_forward");
  const std::vector<Tensor> out =
      cross_entropy::arguments_of(problem.loss)
          .pass_to(
              op, {{"input", problem.input},
                   {"linear_weight", problem.head},
                   {"linear_bias", or_none(problem.bias)},
                   {"chunk_rows", problem.chunk_rows},
                   {"wanted", wanted},
                   {"upstream", or_none(upstream)},
                   {"criterion", static_cast<int64_t>(problem.criterion)},
                   {"teacher_input", or_none(problem.teacher.input)},
                   {"teacher_weight", or_none(problem.teacher.head)},
                   {"beta", problem.teacher.beta},
                   {"packed_head",
                    problem.packed_head.empty() ? c10::IValue() : c10::IValue(problem.packed_head)},
                   {"head_format", problem.head_format}});
  return {out[0], out[1], out[2], {out[3], out[4], out[5]}, out[6]};
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(schema(
      "_linear_cross_entropy_forward(Tensor input, Tensor linear_weight, Tensor? linear_bias, "
      "int? chunk_rows, bool[3] wanted, Tensor? upstream, Tensor target, Tensor? weight=None, *, ",
      cross_entropy::kOptionsSchema, cross_entropy::kPrivateSchema,
      ", int criterion=0, Tensor? teacher_input=None, Tensor? teacher_weight=None, float beta=0.",
      kPackedHeadSchema, ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"));
  implement<&forward<false>, &forward<true>>(m, "_linear_cross_entropy_forward");
}

}  // namespace gpuops::ops::linear_cross_entropy
