// The parts of linear_cross_entropy that its source files share.
#pragma once

#include "ops/loss/op.h"

namespace gpuops::ops::linear_cross_entropy {

constexpr const char* kOp = "linear_cross_entropy";

struct Problem {
  Tensor input;
  Tensor head;
  Tensor bias;                 // may be undefined
  cross_entropy::Inputs loss;  // without logits
  std::optional<int64_t> chunk_rows;
};

// For the input, the head and the bias.
using Wanted = std::array<bool, 3>;

struct Results {
  Tensor loss;
  Tensor lse;
  Tensor prediction;
  std::array<Tensor, 3> gradients;  // empty where not wanted
  Tensor factor;                    // the gradients are still to be multiplied by this
};

// float16 gradients that do not yet include the upstream one are kept in float32, and scaled.
inline bool defers_scale(const Problem& problem, const Tensor& upstream) {
  return problem.input.scalar_type() == at::kHalf && !upstream.defined();
}

// linear_op.cpp: checks, and the private op that tracing sees.

Problem problem_from(const Arguments& arguments);
void check_problem(const Problem& problem);
// `upstream` is each row's gradient for reduction="none", or undefined.
Results call_forward(const Problem& problem, Wanted wanted, const Tensor& upstream);

// linear_chunks.cpp: fills `results`, for real and checked tensors.
void run_chunks(const Problem& problem, Wanted wanted, const Tensor& upstream,
                const Results& results);

}  // namespace gpuops::ops::linear_cross_entropy
