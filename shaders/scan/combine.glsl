// Running totals under the operation COMBINE. A total is the bits of a float32 if TYPE is real, and
// otherwise of an int64. It includes values.glsl.
#include "../common/values.glsl"

const uint TOTAL_TYPE = IS_REAL(TYPE) ? FLOAT32 : INT64;
const uint TOTAL_BYTES = IS_REAL(TYPE) ? 4 : 8;

uvec2 to_total(uint type, uvec2 bits) {
  if (IS_REAL(TYPE)) return bits_of(FLOAT32, as_real(type, bits));
  return bits_of(INT64, as_integer(type, bits));
}

uvec2 from_total(uvec2 total) {
  if (IS_REAL(TYPE)) return bits_of(TYPE, as_real(FLOAT32, total));
  return bits_of(TYPE, as_integer(INT64, total));
}

uvec2 identity() {
  if (COMBINE == SUM) return uvec2(0);
  if (COMBINE == PRODUCT) return bits_of(TOTAL_TYPE, 1.0);
  if (IS_REAL(TYPE)) return bits_of(FLOAT32, COMBINE == MINIMUM ? FLOAT_INFINITY : -FLOAT_INFINITY);
  // Not ?:, since lavapipe applies a constant condition only to the first word of constant vectors.
  if (COMBINE == MINIMUM) return uvec2(~0u, 0x7FFFFFFFu);
  return uvec2(0, 0x80000000u);
}

float log_add_exp(float a, float b) {
  if (isnan(a) || isnan(b)) return FLOAT_NAN;
  float larger = max(a, b);
  if (isinf(larger)) return larger;
  // log(1 + x) as 2 atanh(x / (2 + x)), since a driver's log is not exact near 1.
  float x = exp(min(a, b) - larger);
  float s = x / (2 + x);
  float series = 0;
  [[unroll]] for (int n = 15; n > 0; n -= 2)
    series = series * s * s + 1.0 / n;
  return larger + 2 * s * series;
}

// NaN spreads, and a tie goes to `b`.
uvec2 combine(uint operation, uvec2 a, uvec2 b) {
  if (IS_REAL(TYPE)) {
    float x = as_real(FLOAT32, a);
    float y = as_real(FLOAT32, b);
    if (operation == MAXIMUM) return x > y || isnan(x) ? a : b;
    if (operation == MINIMUM) return x < y || isnan(x) ? a : b;
    if (operation == LOG_SUM_EXP) return bits_of(FLOAT32, log_add_exp(x, y));
    return bits_of(FLOAT32, operation == SUM ? x + y : x * y);
  }
  int64_t x = as_integer(INT64, a);
  int64_t y = as_integer(INT64, b);
  if (operation == MAXIMUM) return x > y ? a : b;
  if (operation == MINIMUM) return x < y ? a : b;
  return bits_of(INT64, operation == SUM ? x + y : x * y);
}

uvec2 combine(uvec2 a, uvec2 b) {
  return combine(COMBINE, a, b);
}
