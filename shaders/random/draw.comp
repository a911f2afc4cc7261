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
// After functions.glsl
#include "distributions.glsl"

PUSH_CONSTANTS(Parameters);

float draw_real(uvec4 words, uint i) {
  float unit = unit_interval(words)[i];
  if (DISTRIBUTION == BERNOULLI) return float(unit < p.a);
  if (DISTRIBUTION == EXPONENTIAL) return waiting_time(words[i]) / p.a;
  if (DISTRIBUTION == NORMAL) return p.a + normal(words, i, p.b);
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
    uvec2 bits =
        DISTRIBUTION == INTEGERS
            ? bits_of(TYPE, p.least + int64_t(scaled_to_range(uvec2(more[i], words[i]), p.range)))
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
