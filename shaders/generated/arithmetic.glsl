// The arithmetic that only generated kernels need. It needs values.glsl and functions.glsl.
#include "../elementwise/integers.glsl"
#include "../elementwise/reals.glsl"
#include "../random/distributions.glsl"

// Each rounds as it does in eager mode. A driver may otherwise regroup (a + b) - a, or contract a
// product in one kernel and not in the one that computes it again.
float added(float a, float b) {
  if (COSTLY_PRECISE) return a + b;
  precise float sum = a + b;
  return sum;
}

float multiplied(float a, float b) {
  if (COSTLY_PRECISE) return a * b;
  precise float product = a * b;
  return product;
}

// The next few take fewer instructions than their namesakes, which a kernel of many steps needs to
// keep up with the fastest memory. A trusted driver's fma is fused.

// The driver takes the reciprocal only once for a row that has one divisor.
float by_reciprocal(float a, float b, bool is_exact) {
  float scale = abs(b) > 1e30 ? 0.25 : 1;
  float inverse = 1 / multiplied(b, scale);
  float rough = multiplied(multiplied(a, scale), inverse);
  if (!is_exact) return rough;
  if (!TRUSTED_ROUNDING) return quotient(a, b);
  precise float better = fma(fma(-rough, b, a) * scale, inverse, rough);
  return is_finite(better) && rough != 0 ? better : rough;
}

float fused_exponential(float x) {
  if (!TRUSTED_ROUNDING) return exponential(x);
  precise float exponent = x * LOG2_E;
  precise float lost = fma(x, 1.92596299e-8, fma(x, LOG2_E, -exponent));
  float rough = exp2(exponent);
  precise float better = fma(rough, lost * LN_2, rough);
  return is_finite(better) ? better : rough;
}

// A fit of log2(erfc(x)) / x. The result is right to 2e-5 of itself.
float quick_erf(float x) {
  float a = min(abs(x), 5);
  float tail = -0.0310205449 + a * (0.00378187378 + a * -0.000173825397);
  float fit = 1.62792017 + a * (0.918185705 + a * (0.14972041 + a * tail));
  return abs(x) > 0.01 ? with_sign_of(1 - exp2(-a * fit), x) : 1.12836 * x;
}

// Of an integer type below 32 bits.
int wrapped(uint type, int x) {
  return as_int(type, bits_of(type, int64_t(x)));
}

// Python's // and %, for a positive divisor.
#define INDEX_DIVISION(Signed, Unsigned)                    \
  Signed index_quotient(Signed a, Signed b) {               \
    Signed sign = a < 0 ? -1 : 0;                           \
    return sign ^ Signed(Unsigned(a ^ sign) / Unsigned(b)); \
  }                                                         \
  Signed index_remainder(Signed a, Signed b) {              \
    return a - index_quotient(a, b) * b;                    \
  }
INDEX_DIVISION(int, uint)
INDEX_DIVISION(int64_t, uint64_t)

// Four neighbouring elements share one draw.
uvec4 words_for(int64_t seed, int64_t element) {
  return philox(uint64_t(seed), 0, uint64_t(element) / 4);
}

int64_t random_integer(int64_t seed, int64_t element, int64_t low, int64_t high) {
  uvec2 bits = philox(uint64_t(seed), 0, uint64_t(element)).xy;
  return low + int64_t(scaled_to_range(bits, uint64_t(high - low)));
}
