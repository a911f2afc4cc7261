// What the source files of the losses that include a head's matrix product share.
#pragma once

#include "ops/loss/op.h"
#include "ops/product/packed.h"

namespace gpuops::ops::linear_cross_entropy {

// What is computed from a chunk of logits. The values are in saved programs.
enum class Criterion : uint8_t {
  CrossEntropy = 0,
  // The loss is [..., 2]: the target's log-probability and the entropy. `lse` is [..., 2] too: the
  // mean logit and the log of the squared probabilities' sum.
  LogProbs = 1,
  // The target is 0, or ignore_index for a row that does not count.
  Distillation = 2,
};

struct Teacher {
  Tensor input;
  Tensor head;
  double beta;
};

struct Problem {
  Tensor input;
  Tensor head;
  Tensor bias;                 // may be undefined
  cross_entropy::Inputs loss;  // without logits
  std::optional<int64_t> chunk_rows;
  Criterion criterion;
  Teacher teacher;  // for distillation
  // The fields of a packed head, for which `head` gives only the shape.
  std::vector<Tensor> packed_head;
  std::string head_format;

  const char* op() const {
    constexpr std::array kNames{"linear_cross_entropy", "linear_log_probs",
                                "linear_distillation_loss"};
    return kNames.at(static_cast<size_t>(criterion));
  }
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

inline const std::string kPackedHeadSchema = ", Tensor[]? packed_head=None, str head_format=\"\"";

Problem problem_from(const Arguments& arguments);
void check_problem(const Problem& problem);
std::optional<product::Packed> packed_head_of(const Problem& problem);
// `upstream` is each row's gradient for reduction="none", or undefined.
Results call_forward(const Problem& problem, Wanted wanted, const Tensor& upstream);

// sweeps.cpp: the other criteria's kernels, on a chunk of `in.logits` from product::workspace. With
// an `upstream`, they write dLogits over those.

// `stats` is int32 [rows, 3]. With `upstream`, neither result is written.
void launch_token_scores(const cross_entropy::Inputs& in, const Tensor& upstream,
                         const Tensor& scores, const Tensor& stats);
// `upstream` has one element or one for each row.
void launch_distillation(const cross_entropy::Inputs& in, const Tensor& teacher_logits, double beta,
                         const Tensor& upstream, const Tensor& losses);

// linear_chunks.cpp: fills `results`, for real and checked tensors.
void run_chunks(const Problem& problem, Wanted wanted, const Tensor& upstream,
                const Results& results);

}  // namespace gpuops::ops::linear_cross_entropy
