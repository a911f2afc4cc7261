// Batch norm and group norm, composed of the device's reductions and elementwise ops in float32.
#include <ATen/ops/empty.h>
#include <ATen/ops/var_mean.h>
#include <c10/util/accumulate.h>

#include "device/registration.h"
#include "ops/common.h"

namespace gpuops::ops::norm {
namespace {

using at::IntArrayRef;
using device::decline_if;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

// Both see their input as [batch, groups, channels of a group, places]. A batch norm has one
// channel in each group, and its statistics also cover the batch.
class Channels {
 public:
  Channels(const Tensor& input, int64_t groups, bool over_batch)
      : input_(input),
        groups_(groups),
        dims_(over_batch ? c10::DimVector{0, 2, 3} : c10::DimVector{2, 3}) {
    decline_if(!input.is_floating_point() || groups <= 0 || input.size(1) % groups != 0);
    values_ = grouped(input);
  }

  // The variances and the means.
  std::tuple<Tensor, Tensor> moments() const { return at::var_mean(values_, dims_, 0, true); }

  Tensor statistic(const Tensor& given) const {
    return given.to(at::kFloat).reshape({-1, groups_, 1, 1});
  }

  Tensor result(const Tensor& means, const Tensor& scales, const Tensor& weight,
                const Tensor& bias) const {
    Tensor y = values_.sub(means).mul_(weight.defined() ? scales.mul(by_channel(weight)) : scales);
    return like_input(bias.defined() ? y.add_(by_channel(bias)) : y);
  }

  // `moving` says that the statistics came from the input.
  Triple gradients(const Tensor& upstream, const Tensor& means, const Tensor& scales,
                   const Tensor& weight, bool moving, std::array<bool, 3> wanted) const {
    const Tensor gradient = grouped(upstream);
    const Tensor y = values_.sub(means).mul_(scales);
    const auto of_parameter = [&](const Tensor& terms) {
      return terms.sum(at::IntArrayRef{0, 3})
          .flatten()
          .to((weight.defined() ? weight : input_).dtype());
    };
    Tensor of_input;
    if (wanted[0]) {
      Tensor g = weight.defined() ? gradient.mul(by_channel(weight)) : gradient;
      if (moving) g = g.sub(g.mean(dims_, true)).addcmul_(y, g.mul(y).mean(dims_, true), -1);
      of_input = like_input(g.mul(scales));
    }
    return {of_input, wanted[1] ? of_parameter(gradient.mul(y)) : Tensor(),
            wanted[2] ? of_parameter(gradient) : Tensor()};
  }

 private:
  Tensor grouped(const Tensor& tensor) const {
    return tensor.to(at::kFloat)
        .reshape({input_.size(0), groups_, input_.size(1) / groups_,
                  c10::multiply_integers(input_.sizes().slice(2))});
  }
  Tensor by_channel(const Tensor& parameter) const {
    return parameter.reshape({groups_, input_.size(1) / groups_, 1});
  }
  Tensor like_input(const Tensor& tensor) const {
    return tensor.reshape(input_.sizes())
        .to(input_.dtype())
        .contiguous(input_.suggest_memory_format());
  }

  Tensor input_;
  int64_t groups_;
  c10::DimVector dims_;
  Tensor values_;
};

Triple batch_norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                  const OptionalTensor& running_mean, const OptionalTensor& running_variance,
                  bool training, double momentum, double epsilon) {
  const Tensor kept_mean = or_undefined(running_mean);
  const Tensor kept_variance = or_undefined(running_variance);
  TORCH_CHECK(kept_mean.defined() == kept_variance.defined() && (training || kept_mean.defined()),
              "batch_norm: expected both running_mean and running_var, or in training neither");
  const Channels channels(input, input.size(1), true);
  const auto [variances, means] =
      training ? channels.moments()
               : std::tuple(channels.statistic(kept_variance), channels.statistic(kept_mean));
  const Tensor scales = variances.add(epsilon).rsqrt_();
  if (training && kept_mean.defined()) {
    const double count = static_cast<double>(input.numel()) / static_cast<double>(input.size(1));
    kept_mean.copy_(kept_mean.to(at::kFloat).lerp(means.flatten(), momentum));
    kept_variance.copy_(
        kept_variance.to(at::kFloat).lerp(variances.flatten().mul(count / (count - 1)), momentum));
  }
  const auto saved = [&](const Tensor& statistic) {
    return training ? statistic.flatten() : at::empty({0}, statistic.options());
  };
  return {channels.result(means, scales, or_undefined(weight), or_undefined(bias)), saved(means),
          saved(scales)};
}

Triple batch_norm_without_statistics(const Tensor& input, const OptionalTensor& weight,
                                     const OptionalTensor& bias, bool training, double momentum,
                                     double epsilon) {
  return batch_norm(input, weight, bias, {}, {}, training, momentum, epsilon);
}

Triple batch_norm_backward(const Tensor& upstream, const Tensor& input,
                           const OptionalTensor& weight, const OptionalTensor& running_mean,
                           const OptionalTensor& running_variance, const OptionalTensor& mean,
                           const OptionalTensor& scale, bool training, double epsilon,
                           std::array<bool, 3> wanted) {
  const Channels channels(input, input.size(1), true);
  const Tensor means = channels.statistic(or_undefined(training ? mean : running_mean));
  const Tensor spreads = channels.statistic(or_undefined(training ? scale : running_variance));
  return channels.gradients(upstream, means, training ? spreads : spreads.add(epsilon).rsqrt_(),
                            or_undefined(weight), training, wanted);
}

Triple group_norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                  int64_t batch, int64_t /*channels*/, int64_t /*places*/, int64_t groups,
                  double epsilon) {
  const Channels channels(input, groups, false);
  const auto [variances, means] = channels.moments();
  const Tensor scales = variances.add(epsilon).rsqrt_();
  return {channels.result(means, scales, or_undefined(weight), or_undefined(bias)),
          means.view({batch, groups}), scales.view({batch, groups})};
}

Triple group_norm_backward(const Tensor& upstream, const Tensor& input, const Tensor& means,
                           const Tensor& scales, const OptionalTensor& weight, int64_t /*batch*/,
                           int64_t /*channels*/, int64_t /*places*/, int64_t groups,
                           std::array<bool, 3> wanted) {
  const Channels channels(input, groups, false);
  return channels.gradients(upstream, channels.statistic(means), channels.statistic(scales),
                            or_undefined(weight), true, wanted);
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("native_batch_norm", &batch_norm);
  m.add("_native_batch_norm_legit", &batch_norm);
  m.add("_native_batch_norm_legit.no_stats", &batch_norm_without_statistics);
  m.add("native_batch_norm_backward", &batch_norm_backward);
  m.add("native_group_norm", &group_norm);
  m.add("native_group_norm_backward", &group_norm_backward);
}

}  // namespace gpuops::ops::norm
