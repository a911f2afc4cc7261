// An elementwise OPERATION on lists of tensors, computed in float32. See table.glsl.
#include "parameters.h"

PUSH_CONSTANTS(ForeachParameters);

#include "table.glsl"

float scalar;
bool all_finite = true;

vec4 computed(vec4 x, vec4 y, vec4 z) {
  if (OPERATION == ADD) return x + p.alpha * y;
  if (OPERATION == DIVIDE) return x / y;
  if (OPERATION == MAXIMUM) return maximum(x, y);
  if (OPERATION == MINIMUM) return minimum(x, y);
  if (OPERATION == LERP) return lerp(x, y, z);
  if (OPERATION == ADDCMUL) return x + scalar * y * z;
  if (OPERATION == ADDCDIV) return x + scalar * y / z;
  if (OPERATION == SQRT) return sqrt(x);
  if (OPERATION == RECIPROCAL) return 1 / x;
  if (OPERATION == UNSCALE) all_finite = all_finite && !any(isnan(x)) && !any(isinf(x));
  return x * y;
}

vec4 operand(uvec4 bits[SLOTS], uint which, uint quad) {
  uint slot = FIRST_INPUT + which;
  return has_slot(READS, slot) ? get_quad(bits[slot], quad) : vec4(scalar);
}

void update(inout uvec4 bits[SLOTS], bool vector) {
  // These work on the bits, which keeps denormals.
  const uint SIGNS = TYPE == FLOAT32 ? 0x80000000u : 0x80008000u;
  if (OPERATION == ZERO) {
    bits[RESULT] = uvec4(0);
  } else if (OPERATION == COPY) {
    bits[RESULT] = bits[FIRST_INPUT + 1];
  } else if (OPERATION == NEGATE) {
    bits[RESULT] = bits[FIRST_INPUT] ^ SIGNS;
  } else if (OPERATION == ABSOLUTE) {
    bits[RESULT] = bits[FIRST_INPUT] & ~SIGNS;
  } else {
    [[unroll]] for (uint quad = 0; quad < VECTOR_QUADS; ++quad) {
      set_quad(bits[RESULT], quad,
               computed(operand(bits, 0, quad), operand(bits, 1, quad), operand(bits, 2, quad)));
    }
  }
}

void main() {
  if (own_group() >= p.table.end_group) return;
  Entry entry = own_entry();
  scalar = SCALAR_TYPE == ABSENT ? entry.scalar : load_float(SCALAR_TYPE, p.scalar, 0);
  visit_own_part(entry);
  if (OPERATION == UNSCALE && !all_finite) Float(p.flag).value = 1;
}
