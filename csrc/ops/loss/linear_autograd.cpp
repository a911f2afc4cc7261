// The public ops that include a head's matrix product: autocast, and when the gradients are
// computed.
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd.h"
#include "ops/checks.h"
#include "ops/loss/linear_op.h"
#include "ops/memory/op.h"
#include "ops/registration.h"

namespace gpuops::ops::linear_cross_entropy {
namespace {

using cross_entropy::Inputs;
using cross_entropy::Options;

// The loss is the node's only output, since compiled autograd refuses any that has no gradient.
Tensor loss_of(AutogradContext* context, const Results& results, Wanted wanted) {
  context->saved_data["wanted"] = c10::List<bool>({wanted[0], wanted[1], wanted[2]});
  context->set_materialize_grads(false);
  return results.loss;
}

Wanted wanted_of(AutogradContext* context) {
  const c10::List<bool> wanted = context->saved_data["wanted"].toBoolList();
  return {wanted[0], wanted[1], wanted[2]};
}

// One entry for each argument of forward.
template <class Gradient>
variable_list gradients_of(AutogradContext* context, const Tensor& upstream,
                           const Gradient& gradient) {
  variable_list gradients(6);
  const Wanted wanted = wanted_of(context);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted.at(i)) gradients[i] = without_second_derivative(gradient(i), upstream);
  }
  return gradients;
}

// A reduced loss has one upstream gradient, so forward computes the rest while it has the logits.
struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& /*head*/,
                        const OptionalTensor& /*bias*/, const Problem& problem, Wanted wanted,
                        Results* results) {
    *results = call_forward(problem, wanted, {});
    context->save_for_backward(
        {results->gradients[0], results->gradients[1], results->gradients[2], results->factor});
    context->saved_data["dtype"] = input.scalar_type();
    context->saved_data["private"] = saves_privately(input);
    return loss_of(context, *results, wanted);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const Tensor& upstream = grads[0];
    if (!upstream.defined()) return variable_list(6);
    const variable_list saved = context->get_saved_variables();
    const at::ScalarType dtype = context->saved_data["dtype"].toScalarType();
    const Tensor factor = upstream.detach() * saved[3];
    if (is_traced(factor)) {
      return gradients_of(context, upstream,
                          [&](size_t i) { return (saved[i].to(at::kFloat) * factor).to(dtype); });
    }
    const bool reusable = context->saved_data["private"].toBool() &&
                          !torch::autograd::get_current_graph_task_keep_graph();
    if (factor.is_privateuseone()) {
      return gradients_of(context, upstream, [&](size_t i) {
        return (reusable ? saved[i].mul_(factor) : saved[i] * factor).to(dtype);
      });
    }
    // As a number: a CUDA scalar would be rounded to the gradients' type first.
    const auto number = factor.item<float>();
    return gradients_of(context, upstream, [&](size_t i) {
      if (!reusable) return (saved[i] * number).to(dtype);
      return (number == 1 ? saved[i] : saved[i].mul_(number)).to(dtype);
    });
  }
};

// Each row has its own upstream gradient, so backward computes the logits again.
struct LinearCrossEntropyRows : torch::autograd::Function<LinearCrossEntropyRows> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& head,
                        const OptionalTensor& /*bias*/, const Problem& problem, Wanted wanted,
                        Results* results) {
    *results = call_forward(problem, {}, {});
    const Inputs& in = problem.loss;
    variable_list saved{input,
                        head,
                        problem.bias,
                        in.target,
                        in.weight,
                        problem.teacher.input,
                        problem.teacher.head};
    saved.insert(saved.end(), problem.packed_head.begin(), problem.packed_head.end());
    context->save_for_backward(saved);
    context->saved_data["head_format"] = problem.head_format;
    context->saved_data["options"] = in.options.saved();
    context->saved_data["criterion"] = static_cast<int64_t>(problem.criterion);
    context->saved_data["beta"] = problem.teacher.beta;
    context->saved_data["chunk_rows"] = problem.chunk_rows;
    return loss_of(context, *results, wanted);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const Tensor& upstream = grads[0];
    if (!upstream.defined()) return variable_list(6);
    const variable_list saved = context->get_saved_variables();
    const Options options = Options::loaded(context->saved_data["options"]);
    const auto criterion = static_cast<Criterion>(context->saved_data["criterion"].toInt());
    const Problem problem{saved[0],
                          saved[1],
                          saved[2],
                          {.target = saved[3],
                           .weight = saved[4],
                           .options = options,
                           .stats = criterion == Criterion::LogProbs},
                          context->saved_data["chunk_rows"].toOptional<int64_t>(),
                          criterion,
                          {saved[5], saved[6], context->saved_data["beta"].toDouble()},
                          {saved.begin() + 7, saved.end()},
                          context->saved_data["head_format"].toStringRef()};
    const Results results = [&] {
      const at::NoGradGuard no_grad;
      return call_forward(problem, wanted_of(context), upstream);
    }();
    return gradients_of(context, upstream, [&](size_t i) { return results.gradients.at(i); });
  }
};

// As for F.linear, with the cast of the head shared with the rest of the autocast region.
Tensor autocast(const char* op, const char* name, const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_meta()) return tensor;
  const c10::DeviceType device = tensor.device().type();
  if (!at::autocast::is_autocast_enabled(device)) return tensor;
  const Checker check(op, name, tensor);  // the cast would read a freed storage
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

// The loss, lse and prediction.
std::vector<Tensor> solve(Problem problem) {
  const char* op = problem.op();
  problem.input = autocast(op, "input", problem.input);
  if (problem.packed_head.empty()) {
    problem.head = autocast(op, "linear_weight", problem.head);
    problem.bias = autocast(op, "linear_bias", problem.bias);
  } else {
    // As in a quantized layer, the input alone decides the dtype.
    problem.head = at::empty({}, problem.input.options()).expand_symint(problem.head.sym_sizes());
    if (problem.bias.defined()) problem.bias = problem.bias.to(problem.input.dtype());
  }
  problem.loss = cross_entropy::without_gradients(problem.loss);
  check_problem(problem);
  const Wanted wanted{needs_grad(op, problem.input), needs_grad(op, problem.head),
                      problem.bias.defined() && needs_grad(op, problem.bias)};
  if (wanted == Wanted{}) {
    const Results results = call_forward(problem, wanted, {});
    return {results.loss, results.lse, results.prediction};
  }
  const OptionalTensor cast_bias = or_none(problem.bias);
  Results results;
  const Tensor loss = problem.loss.options.reduction == "none"
                          ? LinearCrossEntropyRows::apply(problem.input, problem.head, cast_bias,
                                                          problem, wanted, &results)
                          : LinearCrossEntropy::apply(problem.input, problem.head, cast_bias,
                                                      problem, wanted, &results);
  return {loss, results.lse, results.prediction};
}

std::vector<Tensor> loss_op(const Arguments& arguments) {
  return solve(problem_from(arguments));
}

std::vector<Tensor> log_probs_op(const Arguments& arguments) {
  Problem problem = problem_from(arguments);
  problem.criterion = Criterion::LogProbs;
  problem.loss.stats = true;
  const std::vector<Tensor> out = solve(std::move(problem));
  const auto column = [](const Tensor& pairs, int64_t index) {
    return pairs.select(-1, index).clone(at::MemoryFormat::Contiguous);
  };
  return {column(out[0], 0), column(out[0], 1), out[2], column(out[1], 0), column(out[1], 1)};
}

// Cross-entropy's targets say which rows count.
Tensor target_for(const Checker& check, const Tensor& input, const Tensor& mask) {
  TORCH_CHECK(input.dim() >= 1, check.op(),
              ": expected input to have shape [..., features], got a scalar");
  const c10::SymIntArrayRef rows = input.sym_sizes().slice(0, input.dim() - 1);
  if (!mask.defined()) return at::zeros({}, input.options().dtype(at::kLong)).expand_symint(rows);
  check.tensor("mask", mask);
  TORCH_CHECK(at::isIntegralType(mask.scalar_type(), true), check.op(),
              ": expected mask to be bool or of an integer type, got ",
              dtype_name(mask.scalar_type()));
  check.shape("mask", mask, rows);
  return (is_traced(mask) ? mask : readable(mask)).eq(0).to(at::kLong).neg();
}

std::vector<Tensor> distillation_op(const Arguments& arguments) {
  Problem problem = problem_from(arguments);
  problem.criterion = Criterion::Distillation;
  const Checker check(problem.op(), "input", problem.input);
  const double temperature = arguments["temperature"].toDouble();
  TORCH_CHECK(temperature > 1e-30 && temperature < 1e30, check.op(),
              ": expected temperature to be positive and finite, got ", temperature);
  problem.loss.options.logit_scale = 1 / temperature;
  problem.loss.options.ignore_index = -1;
  problem.loss.target = target_for(check, problem.input, arguments.get("mask", Tensor()));
  const auto frozen = [&](const char* name, const Tensor& tensor) {
    check.tensor(name, tensor);
    return autocast(check.op(), name, tensor.detach());
  };
  problem.teacher.input = frozen("teacher_input", problem.teacher.input);
  problem.teacher.head = frozen("teacher_weight", problem.teacher.head);
  return solve(std::move(problem));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(schema("linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor target, *, "
               "Tensor? linear_bias=None, Tensor? weight=None, ",
               cross_entropy::kOptionsSchema, ", int? chunk_rows=None) -> Tensor"),
        kernel_of<&loss_op>());
  m.def(
      schema("_linear_cross_entropy_stats(Tensor input, Tensor linear_weight, Tensor? linear_bias, "
             "int? chunk_rows, Tensor target, Tensor? weight=None, *, ",
             cross_entropy::kOptionsSchema, cross_entropy::kPrivateSchema, kPackedHeadSchema,
             ") -> (Tensor, Tensor, Tensor)"),
      kernel_of<&loss_op>());
  const std::string scored =
      "(Tensor input, Tensor linear_weight, Tensor target, *, Tensor? linear_bias=None, int "
      "ignore_index=-100, float? softcap=None, float logit_scale=1., int? chunk_rows=None";
  const std::string scores =
      ") -> (Tensor log_probs, Tensor entropy, Tensor prediction, Tensor mean_logits, Tensor "
      "log_sum_sq_probs)";
  m.def(schema("linear_log_probs", scored, scores), kernel_of<&log_probs_op>());
  m.def(schema("_packed_log_probs", scored, kPackedHeadSchema, scores), kernel_of<&log_probs_op>());
  m.def(
      "linear_distillation_loss(Tensor input, Tensor linear_weight, Tensor teacher_input, Tensor "
      "teacher_weight, *, float beta=0., float temperature=1., Tensor? mask=None, str "
      "reduction=\"mean\", int? chunk_rows=None) -> Tensor",
      kernel_of<&distillation_op>());
}

}  // namespace gpuops::ops::linear_cross_entropy
