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

// Of an integer type below 32 bits.
int wrapped(uint type, int x) {
  return as_int(type, bits_of(type, int64_t(x)));
}

// Python's // and %, for a positive divisor.
#define INDEX_DIVISION(Signed, Unsigned)                      \
  Signed index_quotient(Signed a, Signed b) {                 \
    Signed sign = a < 0 ? -1 : 0;                             \
    return sign ^ Signed(Unsigned(a ^ sign) / Unsigned(b));   \
  }                                                           \
  Signed index_remainder(Signed a, Signed b) {                \
    return a - index_quotient(a, b) * b;                      \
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
