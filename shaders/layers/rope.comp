// Rotates the two halves a and b of each head's first 2 HALF elements, and copies the REST:
//
//   a' = a cos_a - b sin_a,  b' = b cos_b + a sin_b
//
// A thread takes a vector of each half, or one of the rest.
#include "../kv_cache/slots.h"

BEGIN_FAMILY(rope);

BEGIN_CONSTANTS;
CONSTANT(3, uint, ANGLE_TYPE, FLOAT32);
CONSTANT(4, uint, HALF, 32);
CONSTANT(5, uint, REST, 0);
CONSTANT(6, bool, TRANSPOSED, false);  // the gradient's rotation
CONSTANT(7, bool, WHOLE_VECTORS, true);
// A graph sets these, with whole vectors.
CONSTANT(8, bool, NORMALIZES, false);  // each head first, by RMS; its threads share a subgroup
CONSTANT(9, uint, NORM_WEIGHT_TYPE, ABSENT);
CONSTANT(10, uint, INDEX_BYTES, 0);  // of the positions, if the result goes into a cache too
CONSTANT(11, bool, RING, false);
END_CONSTANTS;

// Contiguous heads in three dimensions, outermost first, with strides in bytes.
struct Heads {
  Address address;
  uint64_t strides[3];
};

READ_ONLY IN_MEMORY(8, Extras) {
  Slots slots;
  Address norm_weight;
  float epsilon;
  float weight_offset;
  uint row_heads;  // of a token
};

struct Parameters {
  Heads x;
  Heads cosines;
  Heads sines;
  Address result;  // contiguous
  ADDRESS_OF(Extras) extras;
  uint sizes[3];
};
SHADER(rope, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/floats.glsl"
// After floats.glsl
#include "../common/row_items.glsl"
#include "../kv_cache/slots.glsl"
#include "../norm/rms.glsl"
#include "rotary.glsl"

PUSH_CONSTANTS(Parameters);

const uint HALF_VECTORS = (HALF + VECTOR_ITEMS - 1) / VECTOR_ITEMS;
const uint HEAD_THREADS = HALF_VECTORS + (REST + VECTOR_ITEMS - 1) / VECTOR_ITEMS;

uvec3 place;
uint head;
uint vector;
Address slot;

Address head_of(Heads heads) {
  return heads.address + place.x * heads.strides[0] + place.y * heads.strides[1] +
         place.z * heads.strides[2];
}

Items load_half(uint type, Heads heads, uint side) {
  Address start = at(head_of(heads), side * HALF, type == FLOAT32 ? 4 : 2);
  return load_items(type, start, vector, HALF, WHOLE_VECTORS);
}

// Into the part of a head that starts at its item `first`.
void store(uint first, uint width, Items items) {
  const uint DIM = 2 * HALF + REST;
  store_items(p.result + (uint64_t(head) * DIM + first) * ITEM_BYTES, vector, width, WHOLE_VECTORS,
              items);
  if (INDEX_BYTES == 0) return;
  uint item = head % p.extras.row_heads * DIM + first + vector * VECTOR_ITEMS;
  uint run = p.extras.slots.head_items;
  if (slot != 0)
    store_items(at(slot, item / run, p.extras.slots.head_bytes), item % run / VECTOR_ITEMS, run,
                true, items);
}

Items normalized(Items x, uint side, float scale) {
  Heads weight = Heads(p.extras.norm_weight, uint64_t[](0, 0, 0));
  Items weights = NORM_WEIGHT_TYPE == ABSENT ? Items(0) : load_half(NORM_WEIGHT_TYPE, weight, side);
  FOR_QUADS(q) x[q] = rms_weighted(x[q], scale, weights[q] + p.extras.weight_offset);
  return as_stored(x);
}

void rotate() {
  Items a = load_half(TYPE, p.x, 0);
  Items b = load_half(TYPE, p.x, 1);
  Items cosines[2] = {load_half(ANGLE_TYPE, p.cosines, 0), load_half(ANGLE_TYPE, p.cosines, 1)};
  Items sines[2] = {load_half(ANGLE_TYPE, p.sines, 0), load_half(ANGLE_TYPE, p.sines, 1)};
  if (NORMALIZES) {
    float sum = add_squares(add_squares(0, a), b);
    [[unroll]] for (uint step = 1; step < HALF_VECTORS; step *= 2)
      sum += subgroupShuffleXor(sum, step);
    float scale = rms_scale(sum, 2 * HALF, p.extras.epsilon);
    a = normalized(a, 0, scale);
    b = normalized(b, 1, scale);
  }
#define BOTH(first, second) vec2(first[i / 4][i % 4], second[i / 4][i % 4])
  [[unroll]] for (uint i = 0; i < VECTOR_ITEMS; ++i) {
    vec2 own_sines = BOTH(sines[0], sines[1]);
    vec2 pair =
        turned(BOTH(a, b), BOTH(cosines[0], cosines[1]), TRANSPOSED ? -own_sines.yx : own_sines);
    a[i / 4][i % 4] = pair.x;
    b[i / 4][i % 4] = pair.y;
  }
  store(0, HALF, a);
  store(HALF, HALF, b);
}

void main() {
  uint thread = group_index() * THREADS + THREAD_INDEX(NORMALIZES && HALF_VECTORS > 1);
  head = thread / HEAD_THREADS;
  vector = thread % HEAD_THREADS;
  uint line = head / p.sizes[2];
  place.x = line / p.sizes[1];
  place.yz = uvec2(line - place.x * p.sizes[1], head - line * p.sizes[2]);
  if (place.x >= p.sizes[0]) return;
  if (INDEX_BYTES > 0)
    slot = slot_address(p.extras.slots, head / p.extras.row_heads, INDEX_BYTES, RING, p.result);

  if (REST > 0 && vector >= HALF_VECTORS) {
    vector -= HALF_VECTORS;
    store(2 * HALF, REST,
          load_items(TYPE, head_of(p.x) + 2 * HALF * ITEM_BYTES, vector, REST, WHOLE_VECTORS));
  } else if (HALF > 0) {
    rotate();
  }
}
#endif
