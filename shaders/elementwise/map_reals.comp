// Elementwise ops of the floating types, in float32. See map.glsl.
#include "parameters.h"
#include "../common/values.glsl"
// After values.glsl
#include "../common/functions.glsl"
// After functions.glsl
#include "reals.glsl"
// After reals.glsl
#include "activations.glsl"

PUSH_CONSTANTS(Parameters);

#define Value float
#define value_of as_real
const uint SCALAR_TYPE = FLOAT32;

// A 16-bit result rounds the last few bits away.
float divided(float a, float b) {
  return TYPE == FLOAT32 ? quotient(a, b) : quick_quotient(a, b);
}

float compute(float a, float b, float c, float d, float e) {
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
    case NEG: return negated(a);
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
    case RSQRT: return reciprocal_root(a);
    case HYPOT: return hypotenuse(a, b);
    case EXP: return exponential(a);
    case EXP2: return two_to_the(a);
    case EXPM1: return exp_minus_one(a);
    case LOG: return logarithm(a);
    case LOG2: return binary_logarithm(a);
    case LOG10: return decimal_logarithm(a);
    case LOG1P: return log_one_plus(a);
    case LOGADDEXP: return isinf(a) && a == b ? a : larger(a, b) + softplus(-abs(a - b));
    case XLOGY: return a == 0 && !isnan(b) ? 0 : a * logarithm(b);
    case SIN: return sine_and_cosine(a).x;
    case COS: return sine_and_cosine(a).y;
    case TAN: return tangent(a);
    case ASIN: return angle_of(a, other_side(a));
    case ACOS: return angle_of(other_side(a), a);
    case ATAN: return angle_of(a, 1);
    case ATAN2: return angle_of(a, b);
    case SINH: return hyperbolic_sine(a);
    case COSH: return hyperbolic(a, 1);
    case TANH: return hyperbolic_tangent(a);
    case ASINH: return with_sign_of(inverse_hyperbolic(abs(a), true), a);
    case ACOSH: return inverse_hyperbolic(a, false);
    case ATANH: return inverse_hyperbolic_tangent(a);
    case ERF: return error_function(a);
    case ERFC: return signed_complementary_erf(a);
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
