// The gates of nn.LSTM and nn.GRU. torch expects these ops of every accelerator, and has no CPU
// kernel to fall back to. They are composed above autograd, so the workspace is not needed.
#include <ATen/TensorOperators.h>

#include "device/registration.h"
#include "ops/common.h"

namespace gpuops::ops::composed {
namespace {

Tensor with_bias(const Tensor& gates, const OptionalTensor& given) {
  const Tensor bias = or_undefined(given);
  return bias.defined() ? gates + bias : gates;
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& from_input, const Tensor& from_hidden,
                                             const Tensor& cell, const OptionalTensor& input_bias,
                                             const OptionalTensor& hidden_bias) {
  // The input gate, the forget gate, the candidate and the output gate.
  const auto gates =
      (with_bias(from_input, input_bias) + with_bias(from_hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, cell.new_empty({0})};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& from_input, const Tensor& from_hidden,
                                    const Tensor& state, const OptionalTensor& input_bias,
                                    const OptionalTensor& hidden_bias) {
  // The reset gate, the update gate and the candidate.
  const auto input = with_bias(from_input, input_bias).chunk(3, 1);
  const auto hidden = with_bias(from_hidden, hidden_bias).chunk(3, 1);
  const Tensor candidate = (input[2] + (input[0] + hidden[0]).sigmoid() * hidden[2]).tanh();
  return {candidate + (input[1] + hidden[1]).sigmoid() * (state - candidate), state.new_empty({0})};
}

}  // namespace

DEVICE_KERNELS(m) {
  // The second is for inference_mode, which skips the first.
  for (const auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    m.library_for(key).impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    m.library_for(key).impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
  }
}

}  // namespace gpuops::ops::composed
