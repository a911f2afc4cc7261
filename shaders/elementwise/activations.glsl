// The activations and their gradients, with the operands in the order of torch's schemas. `d` and
// `e` are the fourth and the fifth.

float softplus(float x) {
  return (x > 0 ? x : 0) + log_one_plus(exponential(-abs(x)));
}

float normal_cdf(float x) {
  float tail = 0.5 * complementary_erf(abs(x) * SQRT_HALF);
  return x < 0 ? tail : 1 - tail;
}

// GELU's (1 + tanh(y)) / 2 is sigmoid(2 y), which needs no care near zero.
const float GELU_SCALE = 1.5957691216;
const float GELU_CUBIC = 0.044715;

float gelu_gate(float x) {
  return sigmoid(GELU_SCALE * x * (1 + GELU_CUBIC * x * x));
}

float unit_ramp(float x) {
  return isnan(x) ? x : clamp(x + 3, 0, 6) / 6;
}

float activate(float a, float b, float c, float d, float e) {
  float gate = OP == GELU_TANH_GRAD ? gelu_gate(b) : sigmoid(b);
  float bounded = OP != LOGIT || TYPE_B == ABSENT ? a : a < b ? b : a > 1 - b ? 1 - b : a;
  float mish = hyperbolic_tangent(softplus(OP == MISH ? a : b));
  // clang-format off
  switch (OP) {
    case SIGMOID: return sigmoid(a);
    case SIGMOID_GRAD: return a * (1 - b) * b;
    case TANH_GRAD: return a * (1 - b * b);
    case LOGIT: return logarithm(quotient(bounded, 1 - bounded));
    case LOGIT_GRAD: return b < c || b > 1 - c ? (TYPE_C == ABSENT ? FLOAT_NAN : 0) : a / (b * (1 - b));
    case SILU: return a * sigmoid(a);
    case SILU_GRAD: return a * gate * (1 + b * (1 - gate));
    case GELU: return a * normal_cdf(a);
    case GELU_GRAD: return a * (normal_cdf(b) + b * 0.3989422804 * quick_exp(-0.5 * b * b));
    case GELU_TANH: return a * gelu_gate(a);
    case GELU_TANH_GRAD: return a * gate * (1 + b * (1 - gate) * GELU_SCALE * (1 + 3 * GELU_CUBIC * b * b));
    case LEAKY_RELU: return a > 0 ? a : a * b;
    case LEAKY_RELU_GRAD: return b > 0 ? a : a * c;
    case ELU: return a > 0 ? a * c : exp_minus_one(a * d) * b * c;
    // With the input in b, the slope below zero is c exp(d b). Given the result, it is c + d b.
    case ELU_GRAD: return a * (b > 0 ? e : c * exponential(d * b));
    case ELU_RESULT_GRAD: return a * (b > 0 ? e : c + d * b);
    case SOFTPLUS: return a * b > c ? a : softplus(a * b) / b;
    case SOFTPLUS_GRAD: return b * c > d ? a : a * sigmoid(b * c);
    case MISH: return a * mish;
    case MISH_GRAD: return a * (mish + b * gate * (1 - mish * mish));
    case HARDSIGMOID: return unit_ramp(a);
    case HARDSIGMOID_GRAD: return abs(b) < 3 ? a / 6 : 0;
    case HARDSWISH: return a * unit_ramp(a);
    case HARDSWISH_GRAD: return b <= -3 ? 0 : b < 3 ? a * (b / 3 + 0.5) : a;
    case HARDTANH_GRAD: return b <= c || b >= d ? 0 : a;
    case HARDSHRINK: return abs(a) <= b ? 0 : a;
    case SOFTSHRINK: return a > b ? a - b : a < -b ? a + b : a * 0;
    case SHRINK_GRAD: return abs(b) <= c ? 0 : a;
    case LOG_SIGMOID: return -softplus(-a);
    case LOG_SIGMOID_GRAD: return a * sigmoid(-b);
    default: return a * b * c;  // SCALED_PRODUCT
  }
  // clang-format on
}
