// F.scaled_dot_product_attention on the device. torch's composite asks `choose_backend`, turns a
// boolean mask into an additive one, and then calls the "overrideable" ops or its own math path.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "device/registration.h"
#include "ops/attention/problem.h"

namespace gpuops::ops::attention {
namespace {

constexpr const char* kOp = "scaled_dot_product_attention";
constexpr const char* kBackward = "_scaled_dot_product_fused_attention_overrideable_backward";
// Kernels count positions, and the rows of all heads, in 32 bits.
constexpr int64_t kMostPositions = int64_t{1} << 30;

bool fits_scores(const Tensor& mask, const Tensor& query, const Tensor& key) {
  const std::array scores{query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)};
  if (mask.dim() > 4) return false;
  for (int64_t d = 0; d < mask.dim(); ++d) {
    if (mask.sym_size(d) != 1 && mask.sym_size(d) != scores[4 - mask.dim() + d]) return false;
  }
  return true;
}

// What the kernels need and the call lacks, or null. Sizes may be symbolic.
const char* unmet_need(const Tensor& query, const Tensor& key, const Tensor& value,
                       const Tensor& mask, bool grouping) {
  for (const Tensor* tensor : {&query, &key, &value}) {
    if (tensor->is_nested() || tensor->dim() != 4) return "query, key and value of 4 dimensions";
    if (tensor->dtype() != query.dtype() || !is_float_type(query.scalar_type())) {
      return "query, key and value all float32, float16 or bfloat16";
    }
    if (tensor->sym_size(0) != query.sym_size(0)) return "one batch size";
    if (tensor->sym_size(3) > kLargestHead) return "head sizes of at most 256";
  }
  if (key.sym_size(3) != query.sym_size(3)) return "query and key of one head size";
  if (key.sym_size(1) != value.sym_size(1) || key.sym_size(2) != value.sym_size(2)) {
    return "key and value with equal numbers of heads and of positions";
  }
  const c10::SymInt heads = key.sym_size(1);
  if (heads != query.sym_size(1) && heads != 1 &&
      (!grouping || heads == 0 || query.sym_size(1) % heads != 0)) {
    return "as many key heads as query heads, or with enable_gqa a number that divides them";
  }
  if (mask.defined() && !fits_scores(mask, query, key)) {
    return "a mask that broadcasts to [batch, heads, queries, keys]";
  }
  return nullptr;
}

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
  return static_cast<int64_t>(at::SDPBackend::math);
}

Problem checked(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                double dropout, bool causal, std::optional<double> scale) {
  const char* need = unmet_need(query, key, value, mask, true);
  TORCH_CHECK(need == nullptr, kOp, ": the fused kernel needs ", need, ", got shapes ",
              query.sizes(), ", ", key.sizes(), " and ", value.sizes());
  TORCH_CHECK(!mask.defined() || mask.scalar_type() == at::kFloat || mask.dtype() == query.dtype(),
              kOp, ": expected the mask to be float32 or of the query's dtype, got ",
              dtype_name(mask.scalar_type()));
  TORCH_CHECK(dropout >= 0 && dropout <= 1, kOp, ": expected dropout_p between 0 and 1, got ",
              dropout);
  for (const Tensor* tensor : {&query, &key}) {
    TORCH_CHECK(c10::multiply_integers(tensor->sizes().slice(0, 3)) < kMostPositions, kOp,
                ": expected fewer than 2^30 positions in all heads, got shape ", tensor->sizes());
  }
  const double usual_scale = 1 / std::sqrt(static_cast<double>(query.size(3)));
  return {query, {key, value}, mask, scale.value_or(usual_scale), dropout, causal};
}

bool is_empty(const Problem& problem) {
  return problem.query.numel() == 0 || problem.keys[1].numel() == 0;
}

// Laid out like the query, as torch's meta function says. That spares a model the copy in
// `result.transpose(1, 2).contiguous()`.
Tensor empty_result(const Tensor& query, int64_t v_dim) {
  if (query.size(3) == v_dim) return at::empty_like(query);
  std::array<int64_t, 4> order{0, 1, 2, 3};
  std::ranges::stable_sort(order, std::greater(), [&](int64_t d) { return query.stride(d); });
  return at::empty_permuted({query.size(0), query.size(1), query.size(2), v_dim}, order,
                            query.options());
}

std::tuple<Tensor, Tensor, Tensor, Tensor, int64_t, int64_t, Tensor, Tensor, Tensor> forward(
    const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& given_mask,
    double dropout, bool causal, bool return_debug_mask, std::optional<double> scale) {
  TORCH_CHECK(!return_debug_mask, kOp, ": the fused kernel has no debug mask to return");
  const Tensor mask = or_undefined(given_mask);
  const Problem problem = checked(query, key, value, mask, dropout, causal, scale);
  const at::TensorOptions options = query.options();
  const Attended attended{
      .result = empty_result(query, value.size(3)),
      .log_sum_exp = at::empty(query.sizes().slice(0, 3), options.dtype(at::kFloat)),
      .seed = at::empty({}, options.dtype(at::kLong)),
      .offset = at::empty({}, options.dtype(at::kLong))};
  if (is_empty(problem)) {
    attended.result.zero_();
    attended.log_sum_exp.zero_();
  } else {
    launch_forward(problem, attended);
  }
  return {attended.result, attended.log_sum_exp, Tensor(),        Tensor(), query.size(2),
          key.size(2),     attended.seed,        attended.offset, Tensor()};
}

void check_attended(const Problem& problem, const Attended& attended, const Tensor& grad_result) {
  const auto check = [](const char* name, const Tensor& tensor, at::IntArrayRef sizes,
                        at::ScalarType type) {
    TORCH_CHECK(tensor.defined() && tensor.sizes() == sizes && tensor.scalar_type() == type, kOp,
                ": expected ", name, " to be ", dtype_name(type), " of shape ", sizes);
  };
  const Tensor& query = problem.query;
  const std::array sizes{query.size(0), query.size(1), query.size(2), problem.keys[1].size(3)};
  check("grad_out", grad_result, sizes, query.scalar_type());
  check("out", attended.result, sizes, query.scalar_type());
  check("logsumexp", attended.log_sum_exp, query.sizes().slice(0, 3), at::kFloat);
  if (problem.dropout == 0) return;
  check("philox_seed", attended.seed, {}, at::kLong);
  check("philox_offset", attended.offset, {}, at::kLong);
}

using Derivatives = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Derivatives backward(const Tensor& grad_result, const Tensor& query, const Tensor& key,
                     const Tensor& value, const Tensor& mask, std::array<bool, 4> wanted,
                     const Tensor& result, const Tensor& log_sum_exp, const Tensor& /*cum_seq_q*/,
                     const Tensor& /*cum_seq_k*/, int64_t /*max_q*/, int64_t /*max_k*/,
                     double dropout, bool causal, const Tensor& seed, const Tensor& offset,
                     std::optional<double> scale) {
  if (!grad_result.defined()) return {};
  const Problem problem = checked(query, key, value, mask, dropout, causal, scale);
  const Attended attended{result, log_sum_exp, seed, offset};
  check_attended(problem, attended, grad_result);
  const bool for_keys = wanted[1] || wanted[2];
  const bool for_mask = wanted[3] && mask.defined();
  if (is_empty(problem)) {
    return {at::zeros_like(query), at::zeros_like(key), at::zeros_like(value),
            for_mask ? at::zeros_like(mask) : Tensor()};
  }
  const auto by_query = [&](int64_t columns) {
    return at::empty({query.size(0), query.size(1), query.size(2), columns}, log_sum_exp.options());
  };
  const Gradients gradients{.query = at::empty_like(query),
                            .key = for_keys ? at::empty_like(key) : Tensor(),
                            .value = for_keys ? at::empty_like(value) : Tensor(),
                            .statistics = by_query(4),
                            .scores = for_mask ? by_query(key.size(2)).zero_() : Tensor()};
  launch_backward(problem, attended, grad_result, gradients);
  Tensor grad_mask;
  if (for_mask) {
    gradients.scores.mul_(gradients.statistics.narrow(3, 2, 1));
    grad_mask = at::empty_like(mask).copy_(at::sum_to(gradients.scores, mask.sizes()));
  }
  return {gradients.query, gradients.key, gradients.value, grad_mask};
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
