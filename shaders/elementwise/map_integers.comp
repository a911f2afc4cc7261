// Elementwise ops of integers and bools, in 64 bits. See map.glsl.
#include "parameters.h"
#include "../common/fault.glsl"
#include "../common/values.glsl"
#include "integers.glsl"

PUSH_CONSTANTS(Parameters);

#define Value int64_t
#define value_of as_integer
const uint SCALAR_TYPE = INT64;

int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0) return abs(base) != 1 ? 0 : (uint(exponent) & 1u) != 0 ? base : 1;
  int64_t result = 1;
  [[dont_unroll]] for (; exponent != 0; exponent >>= 1) {
    if ((uint(exponent) & 1u) != 0) result *= base;
    base *= base;
  }
  return result;
}

int64_t compute(int64_t a, int64_t b, int64_t c) {
  if (OP == DIV_TRUNC || OP == DIV_FLOOR || OP == REMAINDER || OP == FMOD) {
    if (b == 0) raise_fault(p.extra, 0, 0);
    i64vec2 parts = OP == DIV_FLOOR || OP == REMAINDER ? floored_division(a, b, COMMON == INT64)
                                                       : truncated_division(a, b, COMMON == INT64);
    return OP == DIV_TRUNC || OP == DIV_FLOOR ? parts.x : parts.y;
  }
  bool shifts_all = uint64_t(b) >= 8 * BYTES_OF(COMMON);
  // clang-format off
  switch (OP) {
    case ADD: return a + c * b;
    case SUB: return a - c * b;
    case RSUB: return b - c * a;
    case MUL: return a * b;
    case ADDCMUL: return a + int64_t(p.extra) * b * c;
    case POW: case SMALL_POW: return power(a, b);
    case NEG: return -a;
    case ABS: return abs(a);
    case SIGN: return int(a > 0) - int(a < 0);
    case SIGNBIT: return int(a < 0);
    case IS_POSITIVE_INFINITY: case IS_NEGATIVE_INFINITY: return 0;
    case MAXIMUM: case FMAX: return max(a, b);
    case MINIMUM: case FMIN: return min(a, b);
    case CLAMP: return min(TYPE_B == ABSENT ? a : max(a, b), TYPE_C == ABSENT ? 0x7FFFFFFFFFFFFFFFl : c);
    case WHERE: return a != 0 ? b : c;
    case EQ: return int(a == b);
    case NE: return int(a != b);
    case LT: return int(a < b);
    case LE: return int(a <= b);
    case GT: return int(a > b);
    case GE: return int(a >= b);
    case LOGICAL_AND: return int(a != 0 && b != 0);
    case LOGICAL_OR: return int(a != 0 || b != 0);
    case LOGICAL_XOR: return int((a != 0) != (b != 0));
    case LOGICAL_NOT: return int(a == 0);
    case RELU: return max(a, 0l);
    case THRESHOLD: return a <= b ? c : a;
    case THRESHOLD_GRAD: return b <= c ? 0 : a;
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    case NOT: return COMMON == BOOL ? 1 - a : ~a;
    case SHIFT_LEFT: return shifts_all ? 0 : a << uint(b);
    case SHIFT_RIGHT: return a >> (shifts_all ? 63 : uint(b));
    default: return a;  // a copy, or a rounding
  }
  // clang-format on
}

// A result wraps in its own dtype, even if `out` is wider.
int64_t apply(int64_t a, int64_t b, int64_t c) {
  int64_t x = compute(a, b, c);
  return TYPE == COMMON || OP == COPY ? x : as_integer(COMMON, bits_of(COMMON, x));
}

#include "map.glsl"
