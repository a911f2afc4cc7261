// result[row, column] = addend[row, column] + the sum over layers of values[layer, row, column], in
// float32 and in order. A thread for each four columns; lines are aligned and padded as in
// matmul.glsl. TYPE is the result's.
#include "parameters.h"
#include "../common/floats.glsl"

PUSH_CONSTANTS(SumParameters);

vec4 load_quad(Address base, uint64_t index) {
  return uintBitsToFloat(Vector(base + index * 4).value);
}

void main() {
  uint quad = group_index() * THREADS + gl_LocalInvocationIndex;
  uint64_t row = quad / p.row_quads;
  uint column = quad % p.row_quads * 4;
  if (row >= p.rows) return;
  vec4 sum = vec4(0);
  for (uint layer = 0; layer < p.layers; ++layer) {
    sum += load_quad(p.values + layer * p.layer_bytes, row * p.value_stride + column);
  }
  if (ADDEND) sum += load_quad(p.addend, row * p.addend_stride + column);
  uvec4 bits = uvec4(0);
  set_quad(bits, 0, sum);
  store_unit(p.result + (row * p.result_stride + column) * ITEM_BYTES, 4 * ITEM_BYTES, bits);
}
