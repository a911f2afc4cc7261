// Rotates the two halves a and b of each head's first 2 HALF elements, and copies the REST:
//
//   a' = a cos_a - b sin_a,  b' = b cos_b + a sin_b
//
// A thread takes a vector of each half, or one of the rest.
#include "../common/interface.h"

BEGIN_FAMILY(rope);

BEGIN_CONSTANTS;
CONSTANT(3, uint, ANGLE_TYPE, FLOAT32);
CONSTANT(4, uint, HALF, 32);
CONSTANT(5, uint, REST, 0);
CONSTANT(6, bool, TRANSPOSED, false);  // the gradient's rotation
CONSTANT(7, bool, WHOLE_VECTORS, true);
END_CONSTANTS;

// Contiguous heads in three dimensions, outermost first, with strides in bytes.
struct Heads {
  Address address;
  uint64_t strides[3];
};

struct Parameters {
  Heads x;
  Heads cosines;
  Heads sines;
  Address result;  // contiguous
  uint sizes[3];
};
SHADER(rope, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/floats.glsl"
// After floats.glsl
#include "../common/row_items.glsl"

PUSH_CONSTANTS(Parameters);

const uint HALF_VECTORS = (HALF + VECTOR_ITEMS - 1) / VECTOR_ITEMS;
const uint HEAD_THREADS = HALF_VECTORS + (REST + VECTOR_ITEMS - 1) / VECTOR_ITEMS;

uvec3 place;
uint vector;

Address head_of(Heads heads) {
  return heads.address + place.x * heads.strides[0] + place.y * heads.strides[1] +
         place.z * heads.strides[2];
}

Items load_half(uint type, Heads heads, uint side) {
  Address start = at(head_of(heads), side * HALF, type == FLOAT32 ? 4 : 2);
  return load_items(type, start, vector, HALF, WHOLE_VECTORS);
}

void main() {
  uint thread = group_index() * THREADS + gl_LocalInvocationIndex;
  uint head = thread / HEAD_THREADS;
  vector = thread % HEAD_THREADS;
  uint line = head / p.sizes[2];
  place.x = line / p.sizes[1];
  place.yz = uvec2(line - place.x * p.sizes[1], head - line * p.sizes[2]);
  if (place.x >= p.sizes[0]) return;
  Address result = p.result + uint64_t(head) * ((2 * HALF + REST) * ITEM_BYTES);

  if (REST > 0 && vector >= HALF_VECTORS) {
    uint skipped = 2 * HALF * ITEM_BYTES;
    vector -= HALF_VECTORS;
    store_items(result + skipped, vector, REST, WHOLE_VECTORS,
                load_items(TYPE, head_of(p.x) + skipped, vector, REST, WHOLE_VECTORS));
  } else if (HALF > 0) {
    Items a = load_half(TYPE, p.x, 0);
    Items b = load_half(TYPE, p.x, 1);
    float turn = TRANSPOSED ? -1 : 1;
    Items first = matrixCompMult(a, load_half(ANGLE_TYPE, p.cosines, 0)) -
                  matrixCompMult(b, load_half(ANGLE_TYPE, p.sines, uint(TRANSPOSED))) * turn;
    Items second = matrixCompMult(b, load_half(ANGLE_TYPE, p.cosines, 1)) +
                   matrixCompMult(a, load_half(ANGLE_TYPE, p.sines, 1 - uint(TRANSPOSED))) * turn;
    store_items(result, vector, HALF, WHOLE_VECTORS, first);
    store_items(result + HALF * ITEM_BYTES, vector, HALF, WHOLE_VECTORS, second);
  }
}
#endif
