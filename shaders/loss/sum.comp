// sums[g] = the sum of workgroup g's THREADS * PER_THREAD values, over *divisor if there is one.
#include "parameters.h"
#include "reduce.glsl"

PUSH_CONSTANTS(SumParameters);

void main() {
  uint first = group_index() * THREADS * PER_THREAD;
  if (first >= max(p.count, 1)) return;
  float total = 0;
  [[unroll]] for (uint i = 0; i < PER_THREAD; ++i) {
    uint index = first + i * THREADS + gl_LocalInvocationIndex;
    total += index < p.count ? Float(at(p.values, index, 4)).value : 0;
  }
  total = workgroup_sum(total);
  if (gl_LocalInvocationIndex != 0) return;
  Address sum = at(p.sums, group_index(), 4);
  Float(sum).value = total / load_optional(p.divisor, sum, 1);
}
