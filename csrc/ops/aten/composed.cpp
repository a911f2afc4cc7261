// ATen's other losses, gated activations and weight norm on the device, composed of its kernels in
// float32.
#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "device/registration.h"
#include "ops/common.h"

namespace gpuops::ops::composed {
namespace {

using at::Reduction::Mean;
using at::Reduction::None;
using device::decline_if;
using Pair = std::tuple<Tensor, Tensor>;

Tensor widened(const Tensor& tensor) {
  decline_if(!tensor.is_floating_point());
  return tensor.to(at::kFloat);
}

// The class that each target names, or 0, and its weight, which is 0 if it is ignored.
struct Picks {
  Picks(const Tensor& input, const Tensor& target, const OptionalTensor& weight, int64_t ignored)
      : dim(input.dim() == 1 ? 0 : 1) {
    c10::DimVector sizes(input.sizes());
    decline_if(input.numel() == 0 || input.dim() == 0 ||
               (target.dtype() != at::kLong && target.dtype() != at::kByte));
    sizes.erase(sizes.begin() + dim);
    decline_if(target.sizes() != at::IntArrayRef(sizes));
    const Tensor indices = target.to(at::kLong).unsqueeze(dim);
    valid = indices != ignored;
    classes = indices * valid;
    weights = valid.to(at::kFloat);
    if (!or_undefined(weight).defined()) return;
    const Tensor table = or_undefined(weight);
    decline_if(table.dim() != 1 || table.size(0) != input.size(dim) ||
               table.dtype() != input.dtype());
    weights =
        at::where(valid, widened(table).index_select(0, classes.flatten()).view_as(classes), 0);
  }

  int64_t dim;
  Tensor valid;
  Tensor classes;
  Tensor weights;
};

Pair nll_loss(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
              int64_t reduction, int64_t ignored) {
  const Picks picks(input, target, weight, ignored);
  const Tensor losses =
      at::where(picks.valid, -widened(input.gather(picks.dim, picks.classes)) * picks.weights, 0);
  const bool each = reduction == None && input.dim() > 1;
  const Tensor total = each ? at::zeros({}, losses.options()) : picks.weights.sum();
  const Tensor loss = each                ? losses.squeeze(1)
                      : reduction == Mean ? losses.sum() / total
                                          : losses.sum();
  return {loss.to(input.dtype()), total.to(input.dtype())};
}

// The saved total has been rounded to the input's dtype, where it may even be infinite.
Tensor nll_loss_backward(const Tensor& upstream, const Tensor& input, const Tensor& target,
                         const OptionalTensor& weight, int64_t reduction, int64_t ignored,
                         const Tensor& /*total*/) {
  const Picks picks(input, target, weight, ignored);
  Tensor slopes =
      picks.weights *
      -widened(upstream.dim() > 0 && input.dim() > 1 ? upstream.unsqueeze(1) : upstream);
  if (reduction == Mean) slopes /= picks.weights.sum();
  return at::zeros(input.sizes(), input.options())
      .scatter_(picks.dim, picks.classes, at::where(picks.valid, slopes, 0).to(input.dtype()));
}

Tensor reduced(const Tensor& losses, int64_t reduction, const Tensor& input, const Tensor& target) {
  const Tensor loss = reduction == None ? losses : reduction == Mean ? losses.mean() : losses.sum();
  return loss.to(c10::promoteTypes(input.scalar_type(), target.scalar_type()));
}

Tensor gradient_of(const Tensor& slopes, const Tensor& upstream, int64_t reduction,
                   const Tensor& input) {
  const double share = reduction == Mean ? 1.0 / static_cast<double>(slopes.numel()) : 1;
  return (slopes * (widened(upstream) * share)).to(input.dtype());
}

Tensor mse_loss(const Tensor& input, const Tensor& target, int64_t reduction) {
  return reduced((widened(input) - target).square_(), reduction, input, target);
}

Tensor mse_loss_backward(const Tensor& upstream, const Tensor& input, const Tensor& target,
                         int64_t reduction) {
  return gradient_of((widened(input) - target).mul_(2), upstream, reduction, input);
}

// Huber's loss, divided by its threshold if `Smooth`, which makes it the smooth L1 loss.
template <bool Smooth>
Tensor huber_loss(const Tensor& input, const Tensor& target, int64_t reduction, double threshold) {
  decline_if(!(threshold > 0 || (Smooth && threshold == 0)));
  const Tensor gap = (widened(input) - target).abs_();
  const Tensor losses =
      at::where(gap < threshold, gap.square() / (2 * threshold), gap - threshold / 2);
  return reduced(Smooth ? losses : losses * threshold, reduction, input, target);
}

template <bool Smooth>
Tensor huber_loss_backward(const Tensor& upstream, const Tensor& input, const Tensor& target,
                           int64_t reduction, double threshold) {
  const Tensor gap = widened(input) - target;
  const Tensor slopes =
      threshold == 0 ? gap.sign() : gap.clamp(-threshold, threshold) / (Smooth ? threshold : 1);
  return gradient_of(slopes, upstream, reduction, input);
}

Tensor glu(const Tensor& input, int64_t dim) {
  decline_if(input.dim() == 0 || input.size(dim) % 2 != 0);
  const auto halves = widened(input).chunk(2, dim);
  return (halves[0] * halves[1].sigmoid()).to(input.dtype());
}

Tensor glu_backward(const Tensor& upstream, const Tensor& input, int64_t dim) {
  const auto halves = widened(input).chunk(2, dim);
  const Tensor gate = halves[1].sigmoid();
  return at::cat({upstream * gate, at::sigmoid_backward(upstream * halves[0], gate)}, dim)
      .to(input.dtype());
}

Tensor prelu(const Tensor& input, const Tensor& slope) {
  return at::where(input > 0, input, input * slope);
}

Pair prelu_backward(const Tensor& upstream, const Tensor& input, const Tensor& slope) {
  const Tensor positive = input > 0;
  return {at::where(positive, upstream, upstream * slope),
          at::where(positive, 0, upstream * input)};
}

// Over all dimensions but `kept`.
Tensor sums_beside(const Tensor& terms, int64_t kept, const Tensor& lengths) {
  decline_if(terms.dim() == 0 || lengths.numel() != terms.size(kept));
  c10::DimVector sizes(terms.dim(), 1);
  sizes[c10::maybe_wrap_dim(kept, terms.dim())] = terms.size(kept);
  return terms.sum_to_size(sizes);
}

Pair weight_norm(const Tensor& directions, const Tensor& lengths, int64_t kept) {
  const Tensor wide = widened(directions);
  const Tensor norms = sums_beside(wide.square(), kept, lengths).sqrt_();
  return {(wide * (lengths.reshape_as(norms) / norms)).to(directions.dtype()),
          norms.reshape_as(lengths)};
}

Pair weight_norm_backward(const Tensor& upstream, const Tensor& directions, const Tensor& lengths,
                          const Tensor& given_norms, int64_t kept) {
  const Tensor wide = widened(directions);
  const Tensor along = sums_beside(wide * upstream, kept, lengths);
  const Tensor norms = given_norms.reshape_as(along);
  const Tensor across = upstream - wide * (along / norms.square());
  return {(across * (lengths.reshape_as(norms) / norms)).to(directions.dtype()),
          (along / norms).reshape_as(lengths).to(lengths.dtype())};
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("nll_loss_forward", &nll_loss);
  m.add("nll_loss2d_forward", &nll_loss);
  m.add("nll_loss_backward", &nll_loss_backward);
  m.add("nll_loss2d_backward", &nll_loss_backward);
  m.add("mse_loss", &mse_loss);
  m.add("mse_loss_backward", &mse_loss_backward);
  m.add("huber_loss", &huber_loss<false>);
  m.add("huber_loss_backward", &huber_loss_backward<false>);
  m.add("smooth_l1_loss", &huber_loss<true>);
  m.add("smooth_l1_loss_backward", &huber_loss_backward<true>);
  m.add("glu", &glu);
  m.add("glu_backward", &glu_backward);
  m.add("_weight_norm_interface", &weight_norm);
  m.add("_weight_norm_interface_backward", &weight_norm_backward);
  m.add("_prelu_kernel", &prelu);
  m.add("_prelu_kernel_backward", &prelu_backward);
}

}  // namespace gpuops::ops::composed
