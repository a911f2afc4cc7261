// result = activation(gate) * up, or the gradients of that. A thread takes one vector.
#include "../common/interface.h"

BEGIN_FAMILY(gated);

BEGIN_CONSTANTS;
CONSTANT(3, bool, GELU, false);  // its approximation by tanh; otherwise SiLU
CONSTANT(4, bool, BACKWARD, false);
CONSTANT(5, bool, WHOLE_VECTORS, true);
// Forward alone, with whole vectors. A graph sets it, and drops a first result that nothing needs.
CONSTANT(6, uint, ROTATION, 0);  // the block of hadamard.glsl, which makes the second result
END_CONSTANTS;

struct Parameters {
  Rows gate;
  Rows up;
  Rows upstream;
  Address results[2];  // contiguous; in backward, the gradients of `gate` and `up`
  uint rows;
  uint width;
};
SHADER(gated_activation, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/floats.glsl"
#include "../common/rows.glsl"
// After floats.glsl
#include "../common/row_items.glsl"
#include "../common/hadamard.glsl"
#include "gate.glsl"

PUSH_CONSTANTS(Parameters);

void main() {
  uint vectors = ceil_div(p.width, VECTOR_ITEMS);
  uint thread = group_index() * THREADS + gl_LocalInvocationIndex;
  uint row = thread / vectors;
  uint vector = thread - row * vectors;
  if (row >= p.rows) {
    if (ROTATION == 0) return;
    // It must still meet the barriers, and stores nothing past a row's end.
    row = 0;
    vector = vectors;
  }
  Items gate = load_items(TYPE, row_address(p.gate, row), vector, p.width, WHOLE_VECTORS);
  Items up = load_items(TYPE, row_address(p.up, row), vector, p.width, WHOLE_VECTORS);
  Items upstream =
      BACKWARD ? load_items(TYPE, row_address(p.upstream, row), vector, p.width, WHOLE_VECTORS)
               : up;

  FOR_QUADS(q) {
    vec4 x = gate[q];
    vec4 slope;
    vec4 open = opening(GELU, x, slope);
    gate[q] = BACKWARD ? upstream[q] * up[q] * slope : x * open * up[q];
    up[q] = upstream[q] * (x * open);
  }
  uint64_t start = uint64_t(row) * p.width * ITEM_BYTES;
  if (ROTATION == 0 || p.results[0] != 0)
    store_items(p.results[0] + start, vector, p.width, WHOLE_VECTORS, gate);
  if (BACKWARD) store_items(p.results[1] + start, vector, p.width, WHOLE_VECTORS, up);
  if (ROTATION > 0) {
    store_items(p.results[1] + start, vector, p.width, true,
                rotated(as_stored(gate), gl_LocalInvocationIndex));
  }
}
#endif
