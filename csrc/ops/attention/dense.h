// Attention over dense tensors on the device, [sequence, head, position, item], and its gradients.
#pragma once

#include "ops/attention/problem.h"

namespace gpuops::ops::attention {

// What the kernels need and the call lacks, or null. Sizes may be symbolic.
const char* unmet_need(const Tensor& query, const Tensor& key, const Tensor& value,
                       const Tensor& mask, bool grouping);
Problem dense_problem(const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& mask, double dropout, bool causal, std::optional<double> scale);

Attended attend_densely(const Problem& problem);
// Those of the query, the key, the value, the mask and the sinks. `wanted` is for the first four.
std::array<Tensor, 5> dense_gradients(const Problem& problem, const Attended& attended,
                                      const Tensor& grad_result, std::array<bool, 4> wanted);

}  // namespace gpuops::ops::attention
