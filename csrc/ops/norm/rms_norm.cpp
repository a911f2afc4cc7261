// rms_norm and its gradients.
#include "ops/autograd.h"
#include "ops/norm/op.h"
#include "ops/registration.h"
#include "ops/rows.h"

namespace gpuops::ops::norm {
namespace {

constexpr const char* kOp = "rms_norm";
constexpr int64_t kWidest = int64_t{1} << 20;

void check(const Problem& problem) {
  const Checker check(kOp, "x", problem.x);
  check.floating("x", problem.x);
  check.floating("weight", problem.weight);
  TORCH_CHECK(problem.x.dim() >= 1, kOp, ": expected x to have shape [..., width], got a scalar");
  const c10::SymInt width = problem.x.sym_size(-1);
  check.shape("weight", problem.weight, {width});
  TORCH_SYM_CHECK(width.sym_le(kWidest), kOp, ": expected x to have at most ", kWidest,
                  " columns, got ", width);
  TORCH_CHECK(problem.eps >= 0 && std::isfinite(problem.eps), kOp,
              ": expected a finite eps of 0 or more, got ", problem.eps);
  TORCH_CHECK(std::isfinite(problem.weight_offset), kOp, ": expected a finite weight_offset, got ",
              problem.weight_offset);
  if (!problem.upstream.defined()) return;
  check.dtype("upstream", problem.upstream, problem.x.scalar_type());
  check.shape("upstream", problem.upstream, problem.x.sym_sizes());
}

template <bool kMeta>
Tensor normalize(const Tensor& x, const Tensor& weight, double eps, double weight_offset) {
  const Problem problem{x, weight, eps, weight_offset};
  check(problem);
  Tensor result = result_like<kMeta>(x);
  if (!kMeta && x.numel() > 0) launch_norm(problem, result);
  return result;
}

// The second result is empty unless it is asked for.
template <bool kMeta>
std::tuple<Tensor, Tensor> gradients(const Tensor& upstream, const Tensor& x, const Tensor& weight,
                                     double eps, double weight_offset, bool to_weight) {
  const Problem problem{x, weight, eps, weight_offset, upstream};
  check(problem);
  // In ordinary memory, since torch's own functions come next.
  const Tensor of_x = at::empty_symint(x.sym_sizes(), x.options());
  const Tensor of_weight =
      at::empty_symint({to_weight ? x.sym_size(-1) : c10::SymInt(0)}, weight.options());
  if (kMeta) return {of_x, of_weight};
  if (x.numel() == 0) return {of_x, of_weight.zero_()};
  launch_norm(problem, of_x, at::TensorList(&of_weight, to_weight ? 1 : 0));
  return {of_x, of_weight};
}

Tensor below_autograd(const Tensor& x, const Tensor& weight, double eps, double weight_offset) {
  static const auto op = find_op<decltype(normalize<false>)>("gpuops::rms_norm");
  const at::AutoDispatchBelowADInplaceOrView below;
  return op.call(x, weight, eps, weight_offset);
}

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight, double eps,
                        double weight_offset) {
    context->save_for_backward({x, weight});
    context->saved_data["eps"] = eps;
    context->saved_data["weight_offset"] = weight_offset;
    context->saved_data["to_weight"] = weight.requires_grad();
    return below_autograd(x, weight, eps, weight_offset);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const auto op = find_op<decltype(gradients<false>)>("gpuops::_rms_norm_backward");
    const variable_list saved = context->get_saved_variables();
    const bool to_weight = context->saved_data["to_weight"].toBool();
    const auto [of_x, of_weight] = without_grad([&] {
      return op.call(grads[0], saved[0], saved[1], context->saved_data["eps"].toDouble(),
                     context->saved_data["weight_offset"].toDouble(), to_weight);
    });
    return {without_second_derivative(of_x, grads[0]),
            to_weight ? without_second_derivative(of_weight, grads[0]) : Tensor(), Tensor(),
            Tensor()};
  }
};

Tensor differentiable(const Tensor& x, const Tensor& weight, double eps, double weight_offset) {
  const bool to_x = needs_grad(kOp, x);
  if (!needs_grad(kOp, weight) && !to_x) return below_autograd(x, weight, eps, weight_offset);
  check_dense(kOp, "x", x);
  check_dense(kOp, "weight", weight);
  return RmsNorm::apply(x, weight, eps, weight_offset);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def("rms_norm(Tensor x, Tensor weight, float eps=1e-06, *, float weight_offset=0.0) -> Tensor");
  m.def(
      "_rms_norm_backward(Tensor upstream, Tensor x, Tensor weight, float eps, float "
      "weight_offset, bool to_weight) -> (Tensor, Tensor)");
  implement<&normalize<false>, &normalize<true>>(m, kOp, torch::CppFunction(&differentiable));
  implement<&gradients<false>, &gradients<true>>(m, "_rms_norm_backward");
}

}  // namespace gpuops::ops::norm
