// The Walsh-Hadamard transform of each BLOCK elements of a contiguous, aligned tensor. A thread
// holds a quad, and each pass mixes four threads' quads through shared memory.
#include "../common/interface.h"

BEGIN_FAMILY(rotation);

BEGIN_CONSTANTS;
CONSTANT(3, uint, BLOCK, 256);  // a power of four, and at most 4 THREADS
END_CONSTANTS;

struct Parameters {
  Address x;
  Address result;
  uint quads;
};
SHADER(rotate_rows, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/floats.glsl"

PUSH_CONSTANTS(Parameters);

shared vec4 exchange[2][THREADS];

void main() {
  uint thread = gl_LocalInvocationIndex;
  uint quad = group_index() * THREADS + thread;
  const uint BYTES = 4 * ITEM_BYTES;
  // Scaling first keeps the sums from overflowing where the result would not.
  vec4 x = get_quad(load_unit(at(p.x, min(quad, p.quads - 1), BYTES), BYTES), 0) /
           float(1u << findMSB(BLOCK) / 2);
  x = x.xxzz + x.yyww * vec4(1, -1, 1, -1);
  x = x.xyxy + x.zwzw * vec4(1, 1, -1, -1);
  [[unroll]] for (uint gap = 1, turn = 0; gap < BLOCK / 4; gap *= 4, turn ^= 1) {
    exchange[turn][thread] = x;
    barrier();
    uint first = thread & ~(3 * gap);
    vec2 signs = 1 - 2 * vec2(thread / gap % 2, thread / gap / 2 % 2);
    x = (exchange[turn][first] + signs.x * exchange[turn][first + gap]) +
        signs.y * (exchange[turn][first + 2 * gap] + signs.x * exchange[turn][first + 3 * gap]);
  }
  if (quad < p.quads) store_quad(p.result, quad, 4, x);
}
#endif
