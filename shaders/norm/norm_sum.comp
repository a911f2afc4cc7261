// Sums the parts of a parameter's gradient that norm.glsl has written, in a fixed order.
#include "parameters.h"
#include "../common/floats.glsl"

PUSH_CONSTANTS(SumParameters);

const uint WAYS = THREADS / SUM_QUADS;

shared vec4 totals[THREADS];

void main() {
  uint thread = gl_LocalInvocationIndex;
  uint line = ceil_div(p.width, 8) * 2;
  uint quad = group_index() * SUM_QUADS + thread % SUM_QUADS;
  vec4 total = vec4(0);
  for (uint first = thread / SUM_QUADS; first < p.count; first += 4 * WAYS) {
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      uint part = first + i * WAYS;
      uint64_t index = uint64_t(min(part, p.count - 1)) * (GRADIENTS * line) + min(quad, line - 1);
      vec4 value = uintBitsToFloat(Vector(p.parts + index * 16).value);
      total += part < p.count ? value : vec4(0);
    }
  }
  for (uint gap = THREADS / 2; gap >= SUM_QUADS; gap /= 2) {
    if (thread >= gap && thread < 2 * gap) totals[thread] = total;
    barrier();
    if (thread < gap) total += totals[thread + gap];
  }
  if (thread < SUM_QUADS && 4 * quad < p.width) store_quad(p.result, quad, p.width, total);
}
