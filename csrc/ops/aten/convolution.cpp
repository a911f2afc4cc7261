// Convolutions in one dimension on the device. A depthwise one with a stride of 1 has a kernel, and
// any other is a float32 product for each tap.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "device/registration.h"
#include "ops/checks.h"
#include "ops/sliced_dispatch.h"
#include "shaders/convolution/depthwise.comp"

namespace gpuops::ops::convolution {
namespace {

namespace shader = shaders::depthwise;
using at::IntArrayRef;
using device::decline_if;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

constexpr int64_t kMostTaps = 256;
constexpr int64_t kMostLength = int64_t{1} << 28;

struct Problem {
  Tensor x;
  Tensor weight;
  int64_t stride;
  int64_t padding;
  int64_t dilation;
  int64_t groups;

  int64_t taps() const { return weight.size(2); }
  int64_t span() const { return dilation * (taps() - 1) + 1; }
  std::array<int64_t, 3> result_sizes() const {
    return {x.size(0), weight.size(0), (x.size(2) + 2 * padding - span()) / stride + 1};
  }
  bool has_kernel() const {
    const int64_t longest = x.size(2) + 2 * padding;
    return stride == 1 && groups == x.size(1) && groups == weight.size(0) && taps() <= kMostTaps &&
           longest < kMostLength && weight.numel() < kMaxDimension &&
           x.size(0) * groups * longest < kMaxDimension;
  }
};

// It leaves the other kinds, and the errors, to the CPU.
Problem checked(const Tensor& x, const Tensor& weight, IntArrayRef stride, IntArrayRef padding,
                IntArrayRef dilation, bool transposed, int64_t groups) {
  decline_if(transposed || x.dim() != 3 || weight.dim() != 3 || x.numel() == 0 ||
             weight.numel() == 0 || !x.is_floating_point() || weight.dtype() != x.dtype() ||
             stride.size() != 1 || padding.size() != 1 || dilation.size() != 1);
  Problem problem{x, weight, stride[0], padding[0], dilation[0], groups};
  decline_if(stride[0] < 1 || padding[0] < 0 || dilation[0] < 1 || groups < 1 ||
             weight.size(0) % groups != 0 || weight.size(1) * groups != x.size(1) ||
             problem.span() > x.size(2) + 2 * padding[0]);
  return problem;
}

int64_t count_pieces(const Tensor& y) {
  const int64_t piece = int64_t{16} * shader::PIECE_VECTORS / y.element_size();
  return std::max<int64_t>((y.size(2) + piece / 2) / piece, 1);
}

// See depthwise.comp. `sums` is defined for the weights' gradient alone.
void launch_depthwise(const Problem& problem, const Tensor& x, const Tensor& y, const Tensor& bias,
                      const Tensor& sums, bool flipped) {
  const bool of_weights = sums.defined();
  const int64_t taps = problem.taps();
  runtime::Launch launch(x.device(), runtime::Overlap::WhenDisjoint);
  const vulkan::Tuning& tuning = launch.device().tuning;
  const auto kernel = shader::depthwise(
      {.THREADS = workgroup_size(launch.device(), 128),
       .TYPE = float_type(x),
       .TAPS = problem.dilation == 1 && taps <= 9 ? taps : 1,
       .FLIPPED = flipped,
       .OF_WEIGHTS = of_weights,
       .BIASED = bias.defined(),
       .TURNS = tuned("depthwise.turns", tuning.slow_compiler || tuning.few_registers ? 1 : 4)});
  const shader::Parameters p{.x = launch.dense(runtime::read(x)),
                             .y = launch.dense(of_weights ? runtime::read(y) : runtime::write(y)),
                             .weight = launch.dense(runtime::read(problem.weight)),
                             .bias = launch.dense(runtime::read(bias)),
                             .sums = launch.dense(runtime::write(sums)),
                             .rows = u32(x.size(0) * x.size(1)),
                             .channels = u32(x.size(1)),
                             .pieces = u32(count_pieces(y)),
                             .x_length = u32(x.size(2)),
                             .y_length = u32(y.size(2)),
                             .taps = u32(taps),
                             .dilation = u32(taps > 1 ? problem.dilation : 1),
                             .padding = static_cast<int32_t>(
                                 flipped ? problem.span() - 1 - problem.padding : problem.padding)};
  const int64_t vectors = ceil_div(y.numel() * y.element_size(), 16);
  const int64_t groups = ceil_div(int64_t{p.rows} * p.pieces, kernel.THREADS / shader::SHARERS);
  dispatch_sliced(launch, kernel, p, groups, ceil_div(vectors, groups) * 32 * (taps / kernel.TAPS));
  launch.finish();
}

// [batch, group, channel, position]
Tensor in_groups(const Problem& problem, const Tensor& rows) {
  return rows.unflatten(1, {problem.groups, -1});
}

Tensor padded_input(const Problem& problem) {
  return in_groups(
      problem, at::constant_pad_nd(problem.x.to(at::kFloat), {problem.padding, problem.padding}));
}

Tensor under_tap(const Problem& problem, const Tensor& padded, int64_t tap) {
  const int64_t first = tap * problem.dilation;
  return padded.slice(3, first, first + (problem.result_sizes()[2] - 1) * problem.stride + 1,
                      problem.stride);
}

// For each tap, [group, result channel, input channel].
std::vector<Tensor> tap_matrices(const Problem& problem) {
  return problem.weight.to(at::kFloat).unflatten(0, {problem.groups, -1}).unbind(3);
}

Tensor convolve(const Tensor& x, const Tensor& weight, const OptionalTensor& given_bias,
                IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
                IntArrayRef /*output_padding*/, int64_t groups) {
  const Problem problem = checked(x, weight, stride, padding, dilation, transposed, groups);
  const Tensor bias = or_undefined(given_bias);
  decline_if(bias.defined() &&
             (bias.dtype() != x.dtype() || bias.sizes() != IntArrayRef{weight.size(0)}));
  if (problem.has_kernel()) {
    Tensor y = at::empty(problem.result_sizes(), x.options());
    launch_depthwise(problem, x, y, bias, {}, false);
    return y;
  }
  const Tensor padded = padded_input(problem);
  const Tensor y = at::zeros(problem.result_sizes(), padded.options());
  if (bias.defined()) y.add_(bias.unsqueeze(1));
  for (int64_t tap = 0; const Tensor& matrix : tap_matrices(problem))
    in_groups(problem, y).add_(matrix.matmul(under_tap(problem, padded, tap++)));
  return y.to(x.dtype());
}

// In float32, except the input's.
Gradients depthwise_gradients(const Problem& problem, const Tensor& upstream,
                              std::array<bool, 3> wanted) {
  const Tensor& x = problem.x;
  const Tensor slopes = upstream.contiguous();
  const Tensor of_x = wanted[0] ? at::empty(x.sizes(), x.options()) : Tensor();
  if (wanted[0]) launch_depthwise(problem, slopes, of_x, {}, {}, true);
  if (!wanted[1] && !wanted[2]) return {of_x, {}, {}};
  const int64_t taps = problem.taps();
  const Tensor parts = at::empty({x.size(0), x.size(1), count_pieces(slopes), taps + 1},
                                 x.options().dtype(at::kFloat));
  launch_depthwise(problem, x, slopes, {}, parts, false);
  const Tensor sums = parts.sum(IntArrayRef{0, 2});
  return {of_x, sums.narrow(1, 0, taps).unsqueeze(1), sums.select(1, taps)};
}

Gradients gradients_by_taps(const Problem& problem, const Tensor& upstream,
                            std::array<bool, 3> wanted) {
  const Tensor slopes = in_groups(problem, upstream.to(at::kFloat));
  const Tensor padded = padded_input(problem);
  const Tensor of_padded = at::zeros(padded.sizes(), padded.options());
  std::vector<Tensor> of_taps;
  for (int64_t tap = 0; const Tensor& matrix : tap_matrices(problem)) {
    if (wanted[0]) under_tap(problem, of_padded, tap).add_(matrix.mT().matmul(slopes));
    if (wanted[1]) of_taps.push_back(slopes.matmul(under_tap(problem, padded, tap).mT()).sum(0));
    ++tap;
  }
  return {of_padded.flatten(1, 2).narrow(2, problem.padding, problem.x.size(2)),
          wanted[1] ? at::stack(of_taps, 3).flatten(0, 1) : Tensor(),
          slopes.sum(IntArrayRef{0, 3}).flatten()};
}

Gradients differentiate(const Tensor& upstream, const Tensor& x, const Tensor& weight,
                        at::OptionalIntArrayRef /*bias_sizes*/, IntArrayRef stride,
                        IntArrayRef padding, IntArrayRef dilation, bool transposed,
                        IntArrayRef /*output_padding*/, int64_t groups,
                        std::array<bool, 3> wanted) {
  const Problem problem = checked(x, weight, stride, padding, dilation, transposed, groups);
  decline_if(upstream.dtype() != x.dtype() ||
             upstream.sizes() != IntArrayRef(problem.result_sizes()));
  const auto [of_x, of_weight, of_bias] =
      (problem.has_kernel() ? depthwise_gradients : gradients_by_taps)(problem, upstream, wanted);
  const auto finished = [&](const Tensor& gradient, size_t i) {
    return wanted.at(i) ? gradient.to(x.dtype()).contiguous() : Tensor();
  };
  return {finished(of_x, 0), finished(of_weight, 1), finished(of_bias, 2)};
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("convolution", &convolve);
  // Its other arguments are for cuDNN. A traced model calls it.
  m.add(
      "_convolution",
      +[](const Tensor& x, const Tensor& weight, const OptionalTensor& bias, IntArrayRef stride,
          IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding,
          int64_t groups, bool /*benchmark*/, bool /*deterministic*/, bool /*cudnn_enabled*/,
          bool /*allow_tf32*/) {
        return convolve(x, weight, bias, stride, padding, dilation, transposed, output_padding,
                        groups);
      });
  m.add("convolution_backward", &differentiate);
}

}  // namespace gpuops::ops::convolution
