// Elementwise ops of the floating types, in float32. See map.glsl.
#include "parameters.h"
#include "../common/values.glsl"
// After values.glsl
#include "../common/functions.glsl"
// After functions.glsl
#include "activations.glsl"

PUSH_CONSTANTS(Parameters);

#define Value float
#define value_of as_real
const uint SCALAR_TYPE = FLOAT32;

// A 16-bit result rounds the last few bits away.
float divided(float a, float b) {
  return TYPE == FLOAT32 ? quotient(a, b) : quick_quotient(a, b);
}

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

// Halving the argument keeps exp from overflowing before the result does.
float hyperbolic(float x, float sign) {
  float root = exponential(abs(x) / 2);
  precise float grown = 0.5 * root * root;
  return grown + sign * 0.5 * quick_exp(-abs(x));
}

float hyperbolic_sine(float x) {
  float grown = exp_minus_one(abs(x));
  return with_sign_of(abs(x) < 1 ? 0.5 * (grown + grown / (grown + 1)) : hyperbolic(x, -1), x);
}

// asinh of a magnitude, or acosh.
float inverse_hyperbolic(float x) {
  float above = OP == ASINH ? x + x * x / (1 + sqrt(1 + x * x)) : x - 1 + sqrt((x - 1) * (x + 1));
  return OP == ACOSH && x < 1 ? FLOAT_NAN : x > 1e9 ? logarithm(x) + LN_2 : log_one_plus(above);
}

float compute(float a, float b, float c, float d, float e) {
  vec2 circle = sine_and_cosine(a);
  float other_side = square_root((1 - a) * (1 + a));
  // clang-format off
  switch (OP) {
    case ADD: return a + c * b;
    case SUB: return a - c * b;
    case RSUB: return b - c * a;
    case MUL: return a * b;
    case DIV: return divided(a, b);
    case DIV_TRUNC: return trunc(as_stored(TYPE, quotient(a, b)));
    case FMOD: return truncated_remainder(a, b);
    case ADDCMUL: return a + d * b * c;
    case ADDCDIV: return a + divided(d * b, c);
    case LERP: return abs(c) < 0.5 ? a + c * (b - a) : b - (b - a) * (1 - c);
    case POW: return power(a, b);
    case SMALL_POW: return a * (b > 1 ? a : 1) * (b > 2 ? a : 1);
    case NEG: return uintBitsToFloat(floatBitsToUint(a) ^ 0x80000000u);
    case ABS: return with_sign_of(a, 1);
    case COPYSIGN: return with_sign_of(a, b);
    case SIGN: return float(a > 0) - float(a < 0);
    case SIGNBIT: return float(sign_bit(a));
    case MAXIMUM: return larger(a, b);
    case MINIMUM: return smaller(a, b);
    case FMAX: return a > b || isnan(b) ? a : b;
    case FMIN: return a < b || isnan(b) ? a : b;
    case CLAMP: return smaller(TYPE_B == ABSENT ? a : larger(a, b), TYPE_C == ABSENT ? FLOAT_INFINITY : c);
    case WHERE: return a != 0 ? b : c;
    case EQ: return float(a == b);
    case NE: return float(!(a == b));
    case LT: return float(a < b);
    case LE: return float(a <= b);
    case GT: return float(a > b);
    case GE: return float(a >= b);
    case LOGICAL_AND: return float(!(a == 0 || b == 0));
    case LOGICAL_OR: return float(!(a == 0 && b == 0));
    case LOGICAL_XOR: return float((a == 0) != (b == 0));
    case LOGICAL_NOT: return float(a == 0);
    case IS_POSITIVE_INFINITY: return float(a > FLOAT_MAX);
    case IS_NEGATIVE_INFINITY: return float(a < -FLOAT_MAX);
    case NAN_TO_NUM: return isnan(a) ? b : isinf(a) ? (a > 0 ? c : d) : a;
    case RELU: return a < 0 ? 0 : a;
    case THRESHOLD: return a <= b ? c : a;
    case THRESHOLD_GRAD: return b <= c ? 0 : a;
    case FLOOR: return floor(a);
    case CEIL: return ceil(a);
    case ROUND: return roundEven(a);
    case TRUNC: return trunc(a);
    case FRAC: return a - trunc(a);
    case RECIPROCAL: return divided(1, a);
    case SQRT: return square_root(a);
    case RSQRT: return a < 0 ? FLOAT_NAN : inversesqrt(a);
    case HYPOT: return hypotenuse(a, b);
    case EXP: return exponential(a);
    case EXP2: return isnan(a) ? a : times_power_of_two(isinf(a) ? 1 : exp2(fract(a)), floor(a));
    case EXPM1: return exp_minus_one(a);
    case LOG: return logarithm(a);
    case LOG2: return logarithm(a, 1, LOG2_E);
    case LOG10: return logarithm(a, 0.30102999566, 0.4342944819);
    case LOG1P: return log_one_plus(a);
    case LOGADDEXP: return isinf(a) && a == b ? a : larger(a, b) + softplus(-abs(a - b));
    case XLOGY: return a == 0 && !isnan(b) ? 0 : a * logarithm(b);
    case SIN: return circle.x;
    case COS: return circle.y;
    case TAN: return circle.x / circle.y;
    case ASIN: return angle_of(a, other_side);
    case ACOS: return angle_of(other_side, a);
    case ATAN: return angle_of(a, 1);
    case ATAN2: return angle_of(a, b);
    case SINH: return hyperbolic_sine(a);
    case COSH: return hyperbolic(a, 1);
    case TANH: return hyperbolic_tangent(a);
    case ASINH: return with_sign_of(inverse_hyperbolic(abs(a)), a);
    case ACOSH: return inverse_hyperbolic(a);
    case ATANH: return abs(a) > 1 ? FLOAT_NAN : with_sign_of(0.5 * log_one_plus(2 * abs(a) / (1 - abs(a))), a);
    case ERF: return error_function(a);
    case ERFC: return a < 0 ? 2 - complementary_erf(-a) : complementary_erf(a);
    case ERFINV: return inverse_erf(a);
    default: return a;
  }
  // clang-format on
}

float apply(float a, float b, float c) {
  vec2 more = uintBitsToFloat(unpackUint2x32(p.extra));
  if (OP == COPY) return a;
  if (OP == DIV_FLOOR || OP == REMAINDER) return floored_division(a, b)[OP == REMAINDER ? 1 : 0];
  if (OP >= SIGMOID) return activate(a, b, c, more.x, more.y);
  return compute(a, b, c, more.x, more.y);
}

#include "map.glsl"
