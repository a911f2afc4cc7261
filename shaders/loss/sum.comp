// sums[g] = the sum of workgroup g's THREADS * PER_THREAD values, over *divisor if there is one.
#version 460
#include "../common/base.glsl"
#include "reduce.glsl"

layout(constant_id = 1) const uint PER_THREAD = 8;

struct Parameters {
  Address values;
  Address sums;
  Address divisor;
  uint count;
};
PUSH_CONSTANTS(Parameters p);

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
