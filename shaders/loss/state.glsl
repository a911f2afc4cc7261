// What one row keeps between the kernels of the loss. With x the scaled and capped logit,
//   dLoss/dx[c] = softmax * exp(x[c] - top) - (c == target) * hit - w[c] * spread.
// The maximum stays apart from the sum: one float32 lse is too coarse when logits are large.
layout(buffer_reference, buffer_reference_align = 4) buffer State {
  int target;
  float top;
  float softmax;
  float hit;
  float spread;
  float stored_scale;  // the single-pass gradient is stored times this
};
const uint STATE_BYTES = 24;

const int IGNORED = -1;
const int OUT_OF_RANGE = -2;
const int ON_ANOTHER_RANK = 0x7FFFFFFF;
