// torch's convolutions on the device: the checks, the results' shapes and the choice of method.
#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/aten/convolution/convolution.h"

namespace gpuops::ops::convolution {
namespace {

using at::IntArrayRef;
using device::decline_if;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

class Convolution {
 public:
  // It leaves other dtypes, and the errors, to the CPU.
  Convolution(const Tensor& input, const Tensor& weight, IntArrayRef strides, IntArrayRef padding,
              IntArrayRef dilations, bool transposed, IntArrayRef output_padding, int64_t groups)
      : input_(input),
        weight_(weight),
        transposed_(transposed),
        geometry_{.axes = input.dim() - 2, .groups = groups} {
    const int64_t axes = geometry_.axes;
    decline_if(axes < 1 || axes > 3 || weight.dim() != input.dim() || weight.numel() == 0 ||
               !input.is_floating_point() || weight.dtype() != input.dtype() || groups < 1 ||
               weight.size(0) % groups != 0 || input.size(1) != channels(transposed));
    geometry_.windows = stencil::windows_of(volumes(input), axes, weight.sizes().slice(2), strides,
                                            dilations, padding);
    result_sizes_ = {input.size(0), channels(!transposed)};
    for (int64_t axis = 3 - axes; axis < 3; ++axis) {
      Window& window = geometry_.windows[axis];
      if (transposed) {
        const int64_t extra = stencil::value_along(output_padding, axes, axis, 0);
        decline_if(extra < 0 || extra >= std::max(window.stride, window.dilation));
        window.outputs = window.inputs;
        window.inputs =
            (window.outputs - 1) * window.stride + window.span() - 2 * window.padding + extra;
      } else {
        window.outputs = window.count_outputs();
      }
      decline_if(std::min(window.inputs, window.outputs) < 1 || !window.is_valid());
      result_sizes_.push_back(transposed ? window.inputs : window.outputs);
    }
    const bool is_depthwise = weight.size(0) == groups && weight.size(1) == 1;
    method_ = is_depthwise ? by_channel(geometry_, input.size(0)) : by_products(geometry_);
  }

  Tensor result(const Tensor& bias) const {
    decline_if(bias.defined() &&
               (bias.dtype() != input_.dtype() || bias.sizes() != IntArrayRef{result_sizes_[1]}));
    Tensor result = empty(result_sizes_);
    if (result.numel() > 0) convolve(result, prepared(input_), bias, transposed_);
    return result;
  }

  Gradients gradients(const Tensor& upstream, std::array<bool, 3> wanted) const {
    decline_if(upstream.dtype() != input_.dtype() ||
               upstream.sizes() != IntArrayRef(result_sizes_));
    const Tensor of_input = wanted[0] ? empty(input_.sizes()) : Tensor();
    const Tensor of_weight = wanted[1] ? empty(weight_.sizes()) : Tensor();
    Tensor of_bias;
    if (upstream.numel() == 0) {
      if (wanted[1]) of_weight.zero_();
    } else if (wanted[0] || wanted[1]) {
      const Tensor slopes = prepared(upstream);
      if (wanted[1] && transposed_)
        method_->correlate(volumes(of_weight), slopes, prepared(input_));
      if (wanted[1] && !transposed_)
        of_bias = method_->correlate(volumes(of_weight), prepared(input_), slopes);
      if (wanted[0]) convolve(of_input, slopes, {}, !transposed_);
    }
    if (!wanted[2]) return {of_input, of_weight, {}};
    if (!of_bias.defined()) of_bias = volumes(upstream).sum({0, 2, 3, 4});
    return {of_input, of_weight, of_bias.to(input_.dtype()).contiguous()};
  }

 private:
  // Of y, or else of x.
  int64_t channels(bool of_y) const {
    return of_y ? weight_.size(0) : weight_.size(1) * geometry_.groups;
  }
  Tensor volumes(const Tensor& tensor) const { return stencil::as_volumes(tensor, geometry_.axes); }
  Tensor prepared(const Tensor& image) const { return method_->prepared(volumes(image)); }

  // As with cuDNN, the channels come last if they do in the input or the weight.
  Tensor empty(IntArrayRef sizes) const {
    const at::MemoryFormat format = input_.suggest_memory_format();
    return at::empty(
        sizes, input_.options(),
        format != at::MemoryFormat::Contiguous ? format : weight_.suggest_memory_format());
  }

  void convolve(const Tensor& to, const Tensor& from, const Tensor& bias, bool scatters) const {
    if (scatters) {
      method_->scatter(volumes(to), from, volumes(weight_), bias);
    } else {
      method_->gather(volumes(to), from, volumes(weight_), bias);
    }
  }

  Tensor input_;
  Tensor weight_;
  bool transposed_;
  Geometry geometry_;
  c10::DimVector result_sizes_;
  std::unique_ptr<Method> method_;
};

Tensor convolve(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                IntArrayRef strides, IntArrayRef padding, IntArrayRef dilations, bool transposed,
                IntArrayRef output_padding, int64_t groups, bool /*benchmark*/,
                bool /*deterministic*/, bool /*cudnn_enabled*/, bool /*allow_tf32*/) {
  return Convolution(input, weight, strides, padding, dilations, transposed, output_padding, groups)
      .result(or_undefined(bias));
}

Gradients differentiate(const Tensor& upstream, const Tensor& input, const Tensor& weight,
                        at::OptionalIntArrayRef /*bias_sizes*/, IntArrayRef strides,
                        IntArrayRef padding, IntArrayRef dilations, bool transposed,
                        IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  return Convolution(input, weight, strides, padding, dilations, transposed, output_padding, groups)
      .gradients(upstream, wanted);
}

}  // namespace

DEVICE_KERNELS(m) {
  // Not `convolution`, which calls it: torch.jit.trace does not record that one, but what it runs.
  m.add("_convolution", &convolve);
  m.add("convolution_backward", &differentiate);
}

}  // namespace gpuops::ops::convolution
