// Batch norm and group norm. See shaders/norm/channels.h.
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include "device/registration.h"
#include "ops/common.h"
#include "ops/sliced_dispatch.h"
#include "shaders/norm/channels.h"

namespace gpuops::ops::channel_norm {
namespace {

namespace shader = shaders::channel_norm;
using device::decline_if;
using Triple = std::tuple<Tensor, Tensor, Tensor>;
using Pair = std::array<Tensor, 2>;

constexpr int64_t kTurns = 16;                     // the vectors that a thread takes
constexpr int64_t kMostPieces = int64_t{1} << 22;  // of one statistic

// Means and the inverses of deviations, or if they are `running`, means and variances.
struct Statistics {
  Pair tensors;
  bool running = false;
};

class Norm {
 public:
  // A batch norm has no groups.
  Norm(const Tensor& input, std::optional<int64_t> groups, Tensor weight, Tensor bias,
       double epsilon)
      : over_batch_(!groups), weight_(std::move(weight)), bias_(std::move(bias)) {
    decline_if(!input.is_floating_point() || input.dim() < 2 || input.numel() > INT32_MAX ||
               (groups && (*groups <= 0 || input.size(1) % *groups != 0)));
    int64_t batches = input.size(0);
    const int64_t channels = input.size(1);
    int64_t places = c10::multiply_integers(input.sizes().slice(2));
    statistics_ = groups ? c10::DimVector{batches, *groups} : c10::DimVector{channels};
    format_ = input.suggest_memory_format();
    channels_last_ = format_ != at::MemoryFormat::Contiguous || places == 1;
    x_ = aligned(input, format_);
    if (channels_last_ && over_batch_) places *= std::exchange(batches, 1);

    for (const Tensor& parameter : {weight_, bias_}) check(parameter, channels);
    if (weight_.defined() && bias_.defined() && weight_.dtype() != bias_.dtype())
      std::tie(weight_, bias_) = std::pair(weight_.to(at::kFloat), bias_.to(at::kFloat));
    const int64_t vector_items = 16 / input.element_size();
    items_ = channels_last_ && channels % vector_items != 0 ? 1 : vector_items;
    const int64_t vector_places = channels_last_ ? 1 : items_;
    sharers_ = std::min<int64_t>(std::bit_ceil(u32(ceil_div(places, 4 * vector_places))),
                                 channels_last_ ? 16 : 32);
    problem_ = {.batches = u32(batches),
                .channels = u32(channels),
                .places = u32(places),
                .piece_places = u32(sharers_ * kTurns * vector_places),
                .group_channels = u32(groups ? channels / *groups : 1),
                .options = (weight_.defined() ? shader::WEIGHTED : 0) |
                           (bias_.defined() ? shader::BIASED : 0) |
                           (over_batch_ ? shader::OVER_BATCH : 0),
                .weight_type = weight_.defined() ? float_type(weight_)
                               : bias_.defined() ? float_type(bias_)
                                                 : FLOAT32,
                .epsilon = static_cast<float>(epsilon)};
    decline_if(std::max(problem_.batches, problem_.group_channels) * pieces() > kMostPieces);
  }

  // The input's own. They move the `running` ones, unless those are undefined.
  Statistics measure(const Pair& running = {}, double momentum = 0) const {
    for (const Tensor& each : running) check(each, x_.size(1));
    decline_if(running[0].defined() && running[0].dtype() != running[1].dtype());
    const Pair own{floats(statistics_), floats(statistics_)};
    if (x_.numel() == 0) return {{own[0].zero_(), own[1].zero_()}};
    merge(sum_pieces({}, {}), own, over_batch_, false, running, momentum);
    return {own};
  }

  Tensor result(const Statistics& statistics) const {
    Tensor y = at::empty(x_.sizes(), x_.options(), format_);
    if (y.numel() > 0) walk(shader::channel_apply, y, {}, checked(statistics));
    return y;
  }

  Triple gradients(const Tensor& given, const Statistics& given_statistics,
                   std::array<bool, 3> wanted) const {
    decline_if(given.sizes() != x_.sizes() || !given.is_floating_point());
    const Tensor upstream = aligned(given.to(x_.dtype()), format_);
    const Statistics statistics = checked(given_statistics);
    const Tensor of_x = wanted[0] ? at::empty(x_.sizes(), x_.options(), format_) : Tensor();
    const Pair of_channels{floats(x_.size(1)), floats(x_.size(1))};
    if (x_.numel() == 0) {
      for (const Tensor& sums : of_channels) sums.zero_();
    } else {
      const bool moves = wanted[0] && !statistics.running;
      const bool by_channel = wanted[1] || wanted[2] || (moves && over_batch_);
      const Tensor pieces = by_channel || moves ? sum_pieces(upstream, statistics) : Tensor();
      const Pair sums = over_batch_ ? of_channels : Pair{floats(statistics_), floats(statistics_)};
      if (by_channel) merge(pieces, of_channels, true, true);
      if (moves && !over_batch_) merge(pieces, sums, false, true);
      if (wanted[0]) walk(shader::channel_apply, of_x, upstream, statistics, sums);
    }
    const auto dtype = (weight_.defined() ? weight_ : x_).scalar_type();
    return {of_x, wanted[1] ? of_channels[1].to(dtype) : Tensor(),
            wanted[2] ? of_channels[0].to(dtype) : Tensor()};
  }

 private:
  static void check(const Tensor& parameter, int64_t count) {
    decline_if(parameter.defined() &&
               (!parameter.is_floating_point() || parameter.numel() != count));
  }

  Statistics checked(Statistics statistics) const {
    const auto& [means, spreads] = statistics.tensors;
    decline_if(!means.defined() || !spreads.defined());
    const bool keeps_dtype = statistics.running && means.dtype() == spreads.dtype();
    for (Tensor& each : statistics.tensors) {
      check(each, c10::multiply_integers(statistics_));
      if (!keeps_dtype) each = each.to(at::kFloat);
    }
    return statistics;
  }

  Tensor floats(at::IntArrayRef sizes) const {
    return at::empty(sizes, x_.options().dtype(at::kFloat));
  }
  int64_t pieces() const { return ceil_div(problem_.places, problem_.piece_places); }

  shader::Problem problem_with(const Pair& running) const {
    shader::Problem problem = problem_;
    if (running[0].defined()) {
      problem.options |= shader::RUNNING;
      problem.running_type = float_type(running[0]);
    }
    return problem;
  }

  Tensor sum_pieces(const Tensor& upstream, const Statistics& statistics) const {
    Tensor sums = floats({problem_.batches, problem_.channels, pieces(), 2});
    walk(shader::channel_sums, sums, upstream, statistics);
    return sums;
  }

  void walk(const decltype(shader::channel_sums)& pass, const Tensor& result,
            const Tensor& upstream, const Statistics& statistics, const Pair& sums = {}) const {
    runtime::Launch launch(x_.device(), runtime::Overlap::WhenDisjoint);
    const Address x = launch.strided(runtime::read(x_, runtime::Layout::Strided)).address;
    const auto optional = [&](const Tensor& tensor) {
      return tensor.defined() ? launch.dense(runtime::read(tensor)) : x;
    };
    const int64_t shares =
        int64_t{problem_.batches} * pieces() * problem_.channels / (channels_last_ ? items_ : 1);
    const shader::Parameters p{
        .x = x,
        .upstream = launch.strided(runtime::read(upstream, runtime::Layout::Strided)).address,
        .result = launch.strided(runtime::write(result, runtime::Layout::Strided)).address,
        .weight = optional(weight_),
        .bias = optional(bias_),
        .means = optional(statistics.tensors[0]),
        .spreads = optional(statistics.tensors[1]),
        .sums = {optional(sums[0]), optional(sums[1])},
        .problem = problem_with(statistics.running ? statistics.tensors : Pair()),
        .sharer_bits = u32(std::countr_zero(u32(sharers_))),
        .shares = u32(shares)};
    const uint32_t threads = workgroup_size(launch.device(), 128);
    const int64_t groups = ceil_div(shares, threads / sharers_);
    dispatch_sliced(launch,
                    pass({.THREADS = threads,
                          .TYPE = float_type(x_),
                          .BACKWARD = upstream.defined(),
                          .CHANNELS_LAST = channels_last_,
                          .ITEMS = items_}),
                    p, groups, ceil_div(3 * x_.numel() * x_.element_size(), groups));
    launch.finish();
  }

  void merge(const Tensor& sums, const Pair& results, bool over_batch, bool backward,
             const Pair& running = {}, double momentum = 0) const {
    runtime::Launch launch(x_.device(), runtime::Overlap::WhenDisjoint);
    const Address pieces = launch.dense(runtime::read(sums));
    shader::MergeParameters p{
        .pieces = pieces,
        .weight = weight_.defined() ? launch.dense(runtime::read(weight_)) : pieces,
        .problem = problem_with(running),
        .momentum = static_cast<float>(momentum)};
    for (const size_t i : {0, 1}) {
      p.results[i] = launch.dense(runtime::write(results[i]));
      p.running[i] =
          running[i].defined() ? launch.dense(runtime::update(running[i])) : p.results[i];
    }
    if (over_batch) p.problem.options |= shader::OVER_BATCH;
    const uint32_t threads = workgroup_size(launch.device(), 128);
    const int64_t count = results[0].numel();
    dispatch_sliced(launch, shader::channel_merge({.THREADS = threads, .BACKWARD = backward}), p,
                    count, int64_t{16} * threads + 4 * sums.numel() / count);
    launch.finish();
  }

  bool over_batch_;
  bool channels_last_ = false;
  at::MemoryFormat format_{};
  Tensor x_;
  Tensor weight_;
  Tensor bias_;
  c10::DimVector statistics_;  // their sizes
  int64_t items_ = 0;
  int64_t sharers_ = 0;
  shader::Problem problem_{};
};

Triple batch_norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                  const OptionalTensor& running_mean, const OptionalTensor& running_variance,
                  bool training, double momentum, double epsilon) {
  const Pair running{or_undefined(running_mean), or_undefined(running_variance)};
  TORCH_CHECK(running[0].defined() == running[1].defined() && (training || running[0].defined()),
              "batch_norm: expected both running_mean and running_var, or in training neither");
  const Norm norm(input, {}, or_undefined(weight), or_undefined(bias), epsilon);
  if (!training) {
    const auto nothing = [&] { return at::empty({0}, input.options().dtype(at::kFloat)); };
    return {norm.result({running, true}), nothing(), nothing()};
  }
  const Statistics own = norm.measure(running, momentum);
  return {norm.result(own), own.tensors[0], own.tensors[1]};
}

Triple batch_norm_without_statistics(const Tensor& input, const OptionalTensor& weight,
                                     const OptionalTensor& bias, bool training, double momentum,
                                     double epsilon) {
  return batch_norm(input, weight, bias, {}, {}, training, momentum, epsilon);
}

Triple batch_norm_backward(const Tensor& upstream, const Tensor& input,
                           const OptionalTensor& weight, const OptionalTensor& running_mean,
                           const OptionalTensor& running_variance, const OptionalTensor& mean,
                           const OptionalTensor& spread, bool training, double epsilon,
                           std::array<bool, 3> wanted) {
  const Pair statistics{or_undefined(training ? mean : running_mean),
                        or_undefined(training ? spread : running_variance)};
  return Norm(input, {}, or_undefined(weight), {}, epsilon)
      .gradients(upstream, {statistics, !training}, wanted);
}

Triple group_norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                  int64_t /*batch*/, int64_t /*channels*/, int64_t /*places*/, int64_t groups,
                  double epsilon) {
  const Norm norm(input, groups, or_undefined(weight), or_undefined(bias), epsilon);
  const Statistics own = norm.measure();
  return {norm.result(own), own.tensors[0], own.tensors[1]};
}

Triple group_norm_backward(const Tensor& upstream, const Tensor& input, const Tensor& means,
                           const Tensor& spreads, const OptionalTensor& weight, int64_t /*batch*/,
                           int64_t /*channels*/, int64_t /*places*/, int64_t groups,
                           std::array<bool, 3> wanted) {
  return Norm(input, groups, or_undefined(weight), {}, 0)
      .gradients(upstream, {{means, spreads}}, wanted);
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

}  // namespace gpuops::ops::channel_norm
