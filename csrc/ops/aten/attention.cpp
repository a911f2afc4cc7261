// F.scaled_dot_product_attention on the device. torch's composite asks `choose_backend`, turns a
// boolean mask into an additive one, and then calls the "overrideable" ops or its own math path.
#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/empty_like.h>

#include "device/registration.h"
#include "ops/attention/dense.h"

namespace gpuops::ops::attention {
namespace {

constexpr const char* kOp = "scaled_dot_product_attention";
constexpr const char* kBackward = "_scaled_dot_product_fused_attention_overrideable_backward";
int64_t choose_backend(const Tensor& query, const Tensor& key, const Tensor& value,
                       const OptionalTensor& mask, double /*dropout*/, bool /*causal*/,
                       std::optional<double> /*scale*/, bool enable_gqa) {
  const at::Context& context = at::globalContext();
  // Code written for CUDA asks for a fused kernel by one of CUDA's names.
  const bool wanted = context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() ||
                      context.userEnabledMemEfficientSDP() || context.userEnabledCuDNNSDP();
  const char* need = wanted ? unmet_need(query, key, value, or_undefined(mask), enable_gqa)
                            : "one of the fused backends to be enabled";
  // torch has no batching rule or forward derivative for the overrideable ops.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode)) {
    need = "a call outside torch.func's transforms";
  }
  if (need == nullptr) return static_cast<int64_t>(at::SDPBackend::overrideable);
  TORCH_CHECK(context.userEnabledMathSDP(), kOp,
              ": the math backend is disabled, and the fused kernel needs ", need);
  if (wanted && query.dim() == 4 && !query.is_nested() && !value.is_nested() &&
      (query.sym_size(-1) > kLargestHead || value.sym_size(-1) > kLargestHead)) {
    TORCH_WARN_ONCE(kOp, ": heads of more than ", kLargestHead,
                    " elements take torch's math path, which holds all the scores in memory");
  }
  return static_cast<int64_t>(at::SDPBackend::math);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, int64_t, int64_t, Tensor, Tensor, Tensor> forward(
    const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
    double dropout, bool causal, bool return_debug_mask, std::optional<double> scale) {
  TORCH_CHECK(!return_debug_mask, kOp, ": the fused kernel has no debug mask to return");
  const Attended attended =
      attend_densely(dense_problem(query, key, value, or_undefined(mask), dropout, causal, scale));
  return {attended.result, attended.log_sum_exp, Tensor(),        Tensor(), query.size(2),
          key.size(2),     attended.seed,        attended.offset, Tensor()};
}

using Derivatives = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Derivatives backward(const Tensor& grad_result, const Tensor& query, const Tensor& key,
                     const Tensor& value, const Tensor& mask, std::array<bool, 4> wanted,
                     const Tensor& result, const Tensor& log_sum_exp, const Tensor& /*cum_seq_q*/,
                     const Tensor& /*cum_seq_k*/, int64_t /*max_q*/, int64_t /*max_k*/,
                     double dropout, bool causal, const Tensor& seed, const Tensor& offset,
                     std::optional<double> scale) {
  if (!grad_result.defined()) return {};
  const auto all = dense_gradients(dense_problem(query, key, value, mask, dropout, causal, scale),
                                   {result, log_sum_exp, seed, offset}, grad_result, wanted);
  return {all[0], all[1], all[2], all[3]};
}

// Takes the arguments as `backward` does.
void backward_meta(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  for (const c10::IValue& input : c10::ArrayRef(arguments).slice(1, 4)) {
    const bool given = input.isTensor() && input.toTensor().defined();
    stack->emplace_back(given ? at::empty_like(input.toTensor()) : Tensor());
  }
}

}  // namespace

DEVICE_KERNELS(m) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_backend);
  m.library().impl("_fused_sdp_choice", &choose_backend);
  m.add("_scaled_dot_product_fused_attention_overrideable", &forward);
  m.add(kBackward, &backward);
  // Older versions of torch have no meta function for it.
  const std::string name = std::string("aten::") + kBackward;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::Meta)) {
    m.library_for(c10::DispatchKey::Meta)
        .impl(kBackward, torch::CppFunction::makeFromBoxedFunction<&backward_meta>());
  }
}

}  // namespace gpuops::ops::attention
