// The first pass of the norm of each tensor in a list: each workgroup's sum of squares, sum of
// magnitudes or largest magnitude, in float32. See table.glsl.
#include "norm.glsl"

float total = 0;

void update(inout uvec4 bits[SLOTS], bool vector) {
  [[unroll]] for (uint i = 0; i < (vector ? VECTOR_ITEMS : 1); ++i) {
    float x = get_quad(bits[FIRST_INPUT], i / 4)[i % 4];
    total = combined(
        total, OPERATION == NORM_2 ? x * x : uintBitsToFloat(floatBitsToUint(x) & 0x7FFFFFFFu));
  }
}

void main() {
  if (own_group() >= p.table.end_group) return;
  visit_own_part(own_entry());
  total = combined_over_workgroup(total);
  if (gl_LocalInvocationIndex == 0) Float(at(p.partials, own_group(), 4)).value = total;
}
