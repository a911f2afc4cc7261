// Fills a contiguous tensor with random numbers. A thread draws four, which depend only on the
// generator's state and on their places.
#include "../common/types.h"

BEGIN_FAMILY(random);

const uint UNIFORM = 0;      // from `a` to just below `b`
const uint NORMAL = 1;       // with mean `a` and deviation `b`
const uint BERNOULLI = 2;    // 1 with probability `a`
const uint EXPONENTIAL = 3;  // with rate `a`
const uint INTEGERS = 4;     // `range` of them from `least` on; 0 stands for 2^64

BEGIN_CONSTANTS;
CONSTANT(3, uint, DISTRIBUTION, UNIFORM);
END_CONSTANTS;

struct Parameters {
  Address result;
  uint64_t count;
  uint64_t seed;
  uint64_t offset;
  int64_t least;
  uint64_t range;
  float a;
  float b;
};
SHADER(draw, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/values.glsl"
// After values.glsl
#include "../common/functions.glsl"
#include "../common/philox.glsl"

PUSH_CONSTANTS(Parameters);

// The high half of the product, which scales random bits to the range.
uint64_t scaled_to_range(uvec2 bits) {
  uvec2 range = unpackUint2x32(p.range);
  uint64_t low = uint64_t(bits.x) * range.y + (uint64_t(bits.x) * range.x >> 32);
  uint64_t middle = uint64_t(bits.y) * range.x + uint(low);
  return p.range == 0 ? packUint2x32(bits)
                      : uint64_t(bits.y) * range.y + (low >> 32) + (middle >> 32);
}

// Minus the logarithm of a uniform number, which is neither zero nor infinite.
float waiting_time(uint word) {
  return -logarithm(min((float(word) + 0.5) / 4294967296.0, 0.99999994));
}

float draw_real(uvec4 words, uint i) {
  float unit = unit_interval(words)[i];
  if (DISTRIBUTION == BERNOULLI) return float(unit < p.a);
  if (DISTRIBUTION == EXPONENTIAL) return waiting_time(words[i]) / p.a;
  if (DISTRIBUTION == NORMAL) {
    // Box and Muller's transform makes a pair of each two words.
    vec2 circle = sine_and_cosine(2 * PI * unit_interval(words)[i | 1u]);
    return p.a + p.b * sqrt(2 * waiting_time(words[i & 2u])) * circle[i & 1u];
  }
  float x = p.a + unit * (p.b - p.a);
  // Rounding must not reach the upper end.
  return as_stored(TYPE, x) < as_stored(TYPE, p.b) ? x : p.a;
}

void main() {
  uint64_t thread = uint64_t(group_index()) * THREADS + gl_LocalInvocationIndex;
  uvec4 words = philox(p.seed, p.offset, thread);
  uvec4 more = philox(p.seed, p.offset, ~thread);
  uint bytes = BYTES_OF(TYPE);
  Address address = p.result + 4 * thread * bytes;
  bool whole = bytes < 8 && 4 * thread + 4 <= p.count;
  uvec4 quad = uvec4(0);
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    uvec2 bits = DISTRIBUTION == INTEGERS
                     ? bits_of(TYPE, p.least + int64_t(scaled_to_range(uvec2(more[i], words[i]))))
                     : bits_of(TYPE, draw_real(words, i));
    if (whole) {
      set_item(TYPE, quad, i, bits);
    } else if (4 * thread + i < p.count) {
      store_item(TYPE, address + i * bytes, bits);
    }
  }
  if (whole) store_unit(address, 4 * bytes, quad);
}
#endif
