#include "ops/attention/dense.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

namespace gpuops::ops::attention {
namespace {

constexpr const char* kOp = "scaled_dot_product_attention";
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

}  // namespace

const char* unmet_need(const Tensor& query, const Tensor& key, const Tensor& value,
                       const Tensor& mask, bool grouping) {
  for (const Tensor* tensor : {&query, &key, &value}) {
    if (tensor->is_nested() || tensor->dim() != 4) return "query, key and value of 4 dimensions";
    if (tensor->dtype() != query.dtype() || !is_float_type(query.scalar_type())) {
      return "query, key and value all float32, float16 or bfloat16";
    }
    if (tensor->sym_size(0) != query.sym_size(0)) return "one batch size";
    if (tensor->sym_size(3) > kLargestHead) return "head sizes of at most 512";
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

Problem dense_problem(const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& mask, double dropout, bool causal,
                      std::optional<double> scale) {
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

Attended attend_densely(const Problem& problem) {
  const Tensor& query = problem.query;
  const at::TensorOptions options = query.options();
  Attended attended{.result = empty_result(query, problem.keys[1].size(3)),
                    .log_sum_exp = at::empty(query.sizes().slice(0, 3), options.dtype(at::kFloat)),
                    .seed = at::empty({}, options.dtype(at::kLong)),
                    .offset = at::empty({}, options.dtype(at::kLong))};
  if (is_empty(problem)) {
    attended.result.zero_();
    attended.log_sum_exp.zero_();
  } else {
    launch_forward(problem, attended);
  }
  return attended;
}

std::array<Tensor, 5> dense_gradients(const Problem& problem, const Attended& attended,
                                      const Tensor& grad_result, std::array<bool, 4> wanted) {
  const Tensor& query = problem.query;
  const Tensor& key = problem.keys[0];
  const Tensor& value = problem.keys[1];
  const Tensor& mask = problem.mask;
  const Tensor& sinks = problem.sinks;
  check_attended(problem, attended, grad_result);
  const bool for_keys = wanted[1] || wanted[2];
  const bool for_mask = wanted[3] && mask.defined();
  if (is_empty(problem)) {
    return {at::zeros_like(query), at::zeros_like(key), at::zeros_like(value),
            for_mask ? at::zeros_like(mask) : Tensor(),
            sinks.defined() ? at::zeros_like(sinks) : Tensor()};
  }
  const auto by_query = [&](int64_t columns) {
    return at::empty({query.size(0), query.size(1), query.size(2), columns},
                     attended.log_sum_exp.options());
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
  Tensor grad_sinks;
  if (sinks.defined())
    grad_sinks = gradients.statistics.select(3, 3).sum(at::IntArrayRef{0, 2}).to(sinks.dtype());
  return {gradients.query, gradients.key, gradients.value, grad_mask, grad_sinks};
}

}  // namespace gpuops::ops::attention
