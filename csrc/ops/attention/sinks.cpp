// F.scaled_dot_product_attention with one more logit in each head's softmax, for `optimize`. The
// mask is additive, and gets no gradient.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "ops/attention/dense.h"
#include "ops/autograd.h"
#include "ops/registration.h"

namespace gpuops::ops::attention {
namespace {

constexpr const char* kOp = "_attention_with_sinks";

using Pair = std::tuple<Tensor, Tensor>;

// The tensors are the query, the key, the value and the sinks.
Problem checked(at::TensorList tensors, const OptionalTensor& mask, bool causal, double scale) {
  TORCH_CHECK(tensors.size() == 4, kOp, ": expected a query, a key, a value and sinks");
  const Checker check(kOp, "query", tensors[0]);
  for (const Tensor& tensor : tensors) check.floating("each tensor", tensor);
  if (mask) check.floating("mask", *mask);
  Problem problem =
      dense_problem(tensors[0], tensors[1], tensors[2], or_undefined(mask), 0, causal, scale);
  problem.sinks = tensors[3];
  check_sinks(check, problem.sinks, problem.query.size(1));
  return problem;
}

// The result, as [sequence, position, head, item], and each row's log-sum-exp.
template <bool kMeta>
Pair attend(at::TensorList tensors, const OptionalTensor& mask, bool causal, double scale) {
  if (kMeta) {
    const Tensor& q = tensors[0];
    return {at::empty_symint({q.sym_size(0), q.sym_size(2), q.sym_size(1), tensors[2].sym_size(3)},
                             q.options()),
            at::empty_symint(q.sym_sizes().slice(0, 3), q.options().dtype(at::kFloat))};
  }
  const Attended attended = attend_densely(checked(tensors, mask, causal, scale));
  return {attended.result.transpose(1, 2).contiguous(), attended.log_sum_exp};
}

template <bool kMeta>
std::vector<Tensor> gradients(at::TensorList tensors, const OptionalTensor& mask, bool causal,
                              double scale, const Tensor& result, const Tensor& log_sum_exp,
                              const Tensor& upstream) {
  if (kMeta) return c10::fmap(tensors, [](const Tensor& each) { return at::empty_like(each); });
  const auto all =
      dense_gradients(checked(tensors, mask, causal, scale), {result.transpose(1, 2), log_sum_exp},
                      upstream.transpose(1, 2), {true, true, true, false});
  return {all[0], all[1], all[2], all[4]};
}

struct AttentionWithSinks : torch::autograd::Function<AttentionWithSinks> {
  static variable_list forward(AutogradContext* context, at::TensorList tensors,
                               const OptionalTensor& mask, bool causal, double scale) {
    static const auto op = find_op<decltype(attend<false>)>("gpuops::_attention_with_sinks");
    const at::AutoDispatchBelowADInplaceOrView below;
    auto [result, log_sum_exp] = op.call(tensors, mask, causal, scale);
    context->save_for_backward(
        {tensors[0], tensors[1], tensors[2], tensors[3], or_undefined(mask), result, log_sum_exp});
    context->saved_data["causal"] = causal;
    context->saved_data["scale"] = scale;
    context->mark_non_differentiable({log_sum_exp});
    return {result, log_sum_exp};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const auto op =
        find_op<decltype(gradients<false>)>("gpuops::_attention_with_sinks_backward");
    const variable_list saved = context->get_saved_variables();
    variable_list all = without_grad([&] {
      return op.call(at::TensorList(saved).slice(0, 4), or_none(saved[4]),
                     context->saved_data["causal"].toBool(),
                     context->saved_data["scale"].toDouble(), saved[5], saved[6], grads[0]);
    });
    for (Tensor& gradient : all) gradient = without_second_derivative(gradient, grads[0]);
    all.resize(7);
    return all;
  }
};

Pair differentiable(at::TensorList tensors, const OptionalTensor& mask, bool causal, double scale) {
  TORCH_CHECK(!mask || !wants_grad(kOp, *mask), kOp, ": the mask can get no gradient");
  const variable_list results = AttentionWithSinks::apply(tensors, mask, causal, scale);
  return {results[0], results[1]};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  constexpr const char* kProblem = "(Tensor[] tensors, Tensor? mask, bool causal, float scale";
  m.def(schema(kOp, kProblem, ") -> (Tensor, Tensor)"));
  m.def(schema("_attention_with_sinks_backward", kProblem,
               ", Tensor result, Tensor log_sum_exp, Tensor upstream) -> Tensor[]"));
  implement<&attend<false>, &attend<true>>(m, kOp, torch::CppFunction(&differentiable));
  implement<&gradients<false>, &gradients<true>>(m, "_attention_with_sinks_backward");
}

}  // namespace gpuops::ops::attention
