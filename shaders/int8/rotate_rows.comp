// Applies hadamard.glsl to a contiguous, aligned tensor. A thread takes one vector.
#include "../common/interface.h"

BEGIN_FAMILY(rotation);

BEGIN_CONSTANTS;
CONSTANT(3, uint, ROTATION, 256);  // at most 4 THREADS
END_CONSTANTS;

struct Parameters {
  Address x;
  Address result;
  uint count;
};
SHADER(rotate_rows, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/floats.glsl"
// After floats.glsl
#include "../common/row_items.glsl"
#include "../common/hadamard.glsl"

PUSH_CONSTANTS(Parameters);

void main() {
  const bool WHOLE = ROTATION >= VECTOR_ITEMS;
  uint vector = group_index() * THREADS + gl_LocalInvocationIndex;
  Items x = load_items(TYPE, p.x, vector, p.count, WHOLE);
  store_items(p.result, vector, p.count, WHOLE, rotated(x, gl_LocalInvocationIndex));
}
#endif
