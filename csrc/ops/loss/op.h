// The parts of the cross-entropy ops that their source files and linear_cross_entropy share.
#pragma once

#include "ops/checks.h"
#include "ops/loss/plan.h"
#include "ops/loss/process_group.h"
#include "ops/registration.h"

namespace gpuops::ops::cross_entropy {

constexpr int64_t kStateWords = shader::STATE_BYTES / 4;

// The schema of `Options` and the normalizer, which every form of the loss takes.
inline const std::string kOptionsSchema =
    "int ignore_index=-100, str reduction=\"mean\", float label_smoothing=0., float z_loss=0., "
    "float? softcap=None, float logit_scale=1., Tensor? normalizer=None";
// What the private ops add, for the Python wrappers' `return_stats` and `process_group`.
inline const std::string kPrivateSchema =
    ", bool stats=False, str group=\"\", int rank=0, int ranks=1";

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
  ProcessGroup group;

  Transform transform() const { return {label_smoothing > 0, softcap, logit_scale}; }
  // As autograd keeps them.
  c10::IValue saved() const;
  static Options loaded(const c10::IValue& saved);
};

// `weight` and `normalizer` may be undefined. A floating `target` holds probabilities.
struct Inputs {
  Tensor logits;
  Tensor target;
  Tensor weight;
  Tensor normalizer;
  Options options;
  bool stats;
  bool general;      // see needs_general_kernel
  ClassSlice slice;  // set by `prepare`
};

// What the gradient that the single pass stores is multiplied by.
struct SinglePass {
  std::optional<double> grad_scale;  // without it, the kernel chooses a scale for each row
  bool guarded = false;              // it also does where float16 could not hold the result

  bool may_choose() const { return !grad_scale || guarded; }
};

struct Outputs {
  Tensor loss;
  Tensor state;
  Tensor lse;  // these two are empty unless `stats` was asked for
  Tensor prediction;
  Tensor denominator;  // only the general kernel keeps it apart from the state
};

// op.cpp: checks, and the private ops that tracing sees.

const char* op_name(bool single_pass);
// From the arguments of any form of the loss, and back.
Inputs inputs_from(const Arguments& arguments);
Arguments arguments_of(const Inputs& inputs);
// Detaches the weight and the normalizer, and makes the latter float32.
Inputs without_gradients(Inputs inputs);
void check_inputs(const Inputs& inputs, bool single_pass);
// For probabilities, and for logits whose classes lie apart in memory.
bool needs_general_kernel(const Inputs& inputs);
// The shape of an unreduced loss.
c10::SymIntArrayRef row_sizes(const Inputs& inputs);
// All of `inputs` but the logits.
void check_loss_arguments(const Checker& check, const Inputs& inputs, c10::SymIntArrayRef rows,
                          const c10::SymInt& classes);
// Readies real inputs for the kernels: sets `slice` from this rank's `classes`, checks CPU targets
// against it, and takes a CPU normalizer's value to the device.
void prepare(const Checker& check, Inputs& inputs, int64_t classes);
// Without the state and the denominator.
Outputs empty_outputs(const Inputs& inputs);
void unpack_stats(const Tensor& stats, const Tensor& lse, const Tensor& prediction);
// The scale that the single pass applied to each row.
Tensor stored_scales(const Tensor& state);
Outputs call_forward(const Inputs& inputs, const std::optional<SinglePass>& single_pass = {});
// The gradients of the logits and of the target, as far as they are wanted.
std::vector<Tensor> call_backward(const Tensor& upstream, const Inputs& inputs,
                                  const Outputs& saved, std::array<bool, 2> wanted);
// The same on real tensors. `gradient` may be the logits, and either may be undefined.
void launch_gradients(const Tensor& upstream, const Inputs& inputs, const Outputs& saved,
                      const Tensor& gradient, const Tensor& target_gradient);

// kernels.cpp: the launches, on real and checked tensors.

// result = the sum of `count` floats, over the float at `divisor` unless that is 0.
void sum(runtime::Launch& launch, Address values, int64_t count, Address result, Address divisor);
// Checks the targets, and writes them to `state` unless that is 0. Returns the address of the
// mean's denominator, or 0. One that it counts goes to `total`, if that is given.
Address prepare_targets(runtime::Launch& launch, const Inputs& inputs, Address weight,
                        Address state, Address total = 0);
// Raises at once for an invalid CPU target. It gives a mean the normalizer that it counts
// meanwhile.
void check_targets_by_kernel(Inputs& inputs);
// `stats` is int32 [rows, 2], or undefined.
void launch_loss(const Inputs& inputs, const std::optional<SinglePass>& single_pass,
                 const Tensor& loss, const Tensor& state, const Tensor& stats);
// Overwrites `logits` if `gradient` is undefined. Without `upstream`, the state's scale stands in.
void launch_gradient(const Tensor& upstream, const Tensor& logits, const Tensor& state,
                     const Tensor& weight, const Transform& transform, const Tensor& gradient);
// Turns the gradient that the single pass stored into the one for `upstream`.
void launch_rescale(const Tensor& upstream, const Tensor& stored, const Tensor& state);

// general_kernels.cpp: the same for the general kernel, with at least one logit.

// With a `grad_scale`, it leaves the gradient times that in the logits.
void launch_general_loss(const Inputs& in, std::optional<double> grad_scale, const Outputs& out,
                         const Tensor& stats);
void launch_general_gradients(const Tensor& upstream, const Inputs& in, const Outputs& saved,
                              const Tensor& gradient, const Tensor& target_gradient);
void launch_general_rescale(const Tensor& upstream, const Tensor& stored, double grad_scale);

}  // namespace gpuops::ops::cross_entropy
