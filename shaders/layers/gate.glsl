// The gated activations, SiLU and GELU's approximation by tanh. Both are
// x sigmoid(x (linear + cubic x^2)).

// The sigmoid. `slope` is the derivative of the whole activation.
vec4 opening(bool gelu, vec4 x, out vec4 slope) {
  float linear = gelu ? 1.5957691216 : 1.0;
  // The sigmoid is exactly 0 or 1 long before the square could overflow.
  vec4 cubic = gelu ? 1.5957691216 * 0.044715 * min(x * x, 1e4) : vec4(0);
  vec4 open = 1 / (1 + exp2(-LOG2_E * x * (linear + cubic)));
  slope = open + x * open * (1 - open) * (linear + 3 * cubic);
  return open;
}
