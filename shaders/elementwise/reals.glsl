// torch's elementwise functions of reals that take more than a call of functions.glsl.

float larger(float a, float b) {
  return a > b || isnan(a) ? a : b;
}

float smaller(float a, float b) {
  return a < b || isnan(a) ? a : b;
}

// Python's a // b and a % b.
vec2 floored_division(float a, float b) {
  float rest = truncated_remainder(a, b);
  bool crosses = rest != 0 && (b < 0) != (rest < 0);
  float whole = roundEven(quotient(a - rest, b)) - float(crosses);
  if (b == 0 || whole == 0) whole = b == 0 ? a / b : with_sign_of(0, a / b);
  return vec2(whole, crosses ? rest + b : rest);
}

float hypotenuse(float a, float b) {
  float most = max(abs(a), abs(b));
  float ratio = most == 0 ? 0 : quick_quotient(min(abs(a), abs(b)), most);
  if (isinf(a) || isinf(b)) return FLOAT_INFINITY;
  return isnan(a) || isnan(b) ? FLOAT_NAN : most * square_root(1 + ratio * ratio);
}

// Halving the argument keeps exp from overflowing before the result does. One root is halved by its
// exponent, since NVIDIA would multiply the two first.
float hyperbolic(float x, float sign) {
  float root = exponential(abs(x) / 2);
  float grown = intBitsToFloat(floatBitsToInt(root) - 0x800000) * root;
  return grown + sign * 0.5 * quick_exp(-abs(x));
}

float hyperbolic_sine(float x) {
  float grown = exp_minus_one(abs(x));
  return with_sign_of(abs(x) < 1 ? 0.5 * (grown + grown / (grown + 1)) : hyperbolic(x, -1), x);
}

// asinh of a magnitude, or acosh.
float inverse_hyperbolic(float x, bool of_sine) {
  float above = of_sine ? x + x * x / (1 + sqrt(1 + x * x)) : x - 1 + sqrt((x - 1) * (x + 1));
  return !of_sine && x < 1 ? FLOAT_NAN : x > 1e9 ? logarithm(x) + LN_2 : log_one_plus(above);
}

float inverse_hyperbolic_tangent(float x) {
  float magnitude = 0.5 * log_one_plus(2 * abs(x) / (1 - abs(x)));
  return abs(x) > 1 ? FLOAT_NAN : with_sign_of(magnitude, x);
}

// Of a right triangle whose hypotenuse is 1.
float other_side(float x) {
  return square_root((1 - x) * (1 + x));
}

float tangent(float x) {
  vec2 circle = sine_and_cosine(x);
  return circle.x / circle.y;
}

float negated(float x) {
  return uintBitsToFloat(floatBitsToUint(x) ^ 0x80000000u);
}

float reciprocal_root(float x) {
  return x < 0 ? FLOAT_NAN : inversesqrt(x);
}

float two_to_the(float x) {
  return isnan(x) ? x : times_power_of_two(isinf(x) ? 1 : exp2(fract(x)), floor(x));
}

float binary_logarithm(float x) {
  return logarithm(x, 1, LOG2_E);
}

float decimal_logarithm(float x) {
  return logarithm(x, 0.30102999566, 0.4342944819);
}

float signed_complementary_erf(float x) {
  return x < 0 ? 2 - complementary_erf(-x) : complementary_erf(x);
}

float sigmoid(float x) {
  return 1 / (1 + quick_exp(-x));
}
