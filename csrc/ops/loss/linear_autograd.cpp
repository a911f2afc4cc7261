// The public linear_cross_entropy op: autocast, and when the gradients are computed.
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd.h"
#include "ops/checks.h"
#include "ops/loss/linear_op.h"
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
    const Options& o = in.options;
    context->save_for_backward({input, head, problem.bias, in.target, in.weight});
    context->saved_data["options"] =
        c10::ivalue::Tuple::create({o.ignore_index, o.label_smoothing, o.z_loss, o.softcap,
                                    o.logit_scale, o.group.name, o.group.rank, o.group.size});
    context->saved_data["chunk_rows"] = problem.chunk_rows;
    return loss_of(context, *results, wanted);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const Tensor& upstream = grads[0];
    if (!upstream.defined()) return variable_list(6);
    const variable_list saved = context->get_saved_variables();
    const c10::ArrayRef<c10::IValue> o = context->saved_data["options"].toTupleRef().elements();
    const Options options{o[0].toInt(),
                          "none",
                          o[1].toDouble(),
                          o[2].toDouble(),
                          o[3].toOptional<double>(),
                          o[4].toDouble(),
                          {o[5].toStringRef(), o[6].toInt(), o[7].toInt()}};
    const Problem problem{saved[0],
                          saved[1],
                          saved[2],
                          {.target = saved[3], .weight = saved[4], .options = options},
                          context->saved_data["chunk_rows"].toOptional<int64_t>()};
    const Results results = [&] {
      const at::NoGradGuard no_grad;
      return call_forward(problem, wanted_of(context), upstream);
    }();
    return gradients_of(context, upstream, [&](size_t i) { return results.gradients.at(i); });
  }
};

// As for F.linear, with the cast of the head shared with the rest of the autocast region.
Tensor autocast(const char* name, const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_meta()) return tensor;
  const c10::DeviceType device = tensor.device().type();
  if (!at::autocast::is_autocast_enabled(device)) return tensor;
  const Checker check(kOp, name, tensor);  // the cast would read a freed storage
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

// The loss, lse and prediction.
std::vector<Tensor> loss_op(const Arguments& arguments) {
  Problem problem = problem_from(arguments);
  problem.input = autocast("input", problem.input);
  problem.head = autocast("linear_weight", problem.head);
  problem.bias = autocast("linear_bias", problem.bias);
  problem.loss = cross_entropy::without_gradients(problem.loss);
  check_problem(problem);
  const Wanted wanted{needs_grad(kOp, problem.input), needs_grad(kOp, problem.head),
                      problem.bias.defined() && needs_grad(kOp, problem.bias)};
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

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(schema("linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor target, *, "
               "Tensor? linear_bias=None, Tensor? weight=None, ",
               cross_entropy::kOptionsSchema, ", int? chunk_rows=None) -> Tensor"),
        kernel_of<&loss_op>());
  m.def(
      schema("_linear_cross_entropy_stats(Tensor input, Tensor linear_weight, Tensor? linear_bias, "
             "int? chunk_rows, Tensor target, Tensor? weight=None, *, ",
             cross_entropy::kOptionsSchema, cross_entropy::kPrivateSchema,
             ") -> (Tensor, Tensor, Tensor)"),
      kernel_of<&loss_op>());
}

}  // namespace gpuops::ops::linear_cross_entropy
