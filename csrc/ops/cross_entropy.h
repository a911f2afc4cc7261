// The parts of the cross-entropy ops that their three source files share.
#pragma once

#include "ops/common.h"

namespace gpuops::ops::cross_entropy {

// The int32 words of `State` in shaders/common/cross_entropy_state.glsl.
constexpr int64_t kStateWords = 6;

// What turns a logit into the x of the loss formula, and the gradient back.
struct Transform {
  bool smoothed;
  std::optional<double> softcap;
  double logit_scale;
};

struct Options {
  int64_t ignore_index;
  std::string reduction;
  double label_smoothing;
  double z_loss;
  std::optional<double> softcap;
  double logit_scale;

  Transform transform() const { return {label_smoothing > 0, softcap, logit_scale}; }
};

// `weight` and `normalizer` may be undefined.
struct Inputs {
  Tensor logits;
  Tensor target;
  Tensor weight;
  Tensor normalizer;
  Options options;
  bool stats;
};

struct Outputs {
  Tensor loss;
  Tensor state;
  Tensor lse;  // these two are empty unless `stats` was asked for
  Tensor prediction;
};

// cross_entropy.cpp: checks, and the private ops that tracing sees.

const char* op_name(bool single_pass);
void check_inputs(const Inputs& inputs, bool single_pass);
Outputs call_forward(const Inputs& inputs);
// Without a `grad_scale` the kernel chooses one for each row.
Outputs call_single_pass(const Inputs& inputs, std::optional<double> grad_scale);
Tensor call_backward(const Tensor& upstream, const Tensor& logits, const Tensor& state,
                     const Tensor& weight, const Transform& transform);

// cross_entropy_kernels.cpp: the launches, on real and checked tensors.

struct SinglePass {
  std::optional<double> grad_scale;
};

// `stats` is int32 [rows, 2], or undefined.
void launch_loss(const Inputs& inputs, const std::optional<SinglePass>& single_pass,
                 const Tensor& loss, const Tensor& state, const Tensor& stats);
// Overwrites `logits` if `gradient` is undefined.
void launch_gradient(const Tensor& upstream, const Tensor& logits, const Tensor& state,
                     const Tensor& weight, const Transform& transform, const Tensor& gradient);
// Turns the gradient that the single pass stored into the one for `upstream`.
void launch_rescale(const Tensor& upstream, const Tensor& stored, const Tensor& state);

// The parameters that every form's schema has after `logits`, as C++ and as a schema.
#define GPUOPS_LOSS_PARAMETERS                                              \
  const Tensor &target, const OptionalTensor &weight, int64_t ignore_index, \
      std::string_view reduction, double label_smoothing, double z_loss,    \
      std::optional<double> softcap, double logit_scale, const OptionalTensor &normalizer
#define GPUOPS_LOSS_SCHEMA                                                                 \
  "Tensor target, Tensor? weight=None, *, int ignore_index=-100, str reduction=\"mean\", " \
  "float label_smoothing=0., float z_loss=0., float? softcap=None, float logit_scale=1., " \
  "Tensor? normalizer=None"
#define GPUOPS_LOSS_INPUTS(stats)                                                              \
  Inputs {                                                                                     \
    logits, target, or_undefined(weight), or_undefined(normalizer),                            \
        {ignore_index, std::string(reduction), label_smoothing, z_loss, softcap, logit_scale}, \
        stats                                                                                  \
  }

}  // namespace gpuops::ops::cross_entropy
