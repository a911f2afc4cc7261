// The softmax of contiguous rows or its logarithm, or the gradient of their input. `lanes` threads
// share a row. Each holds BATCH vectors in registers. A row that is longer than that is read twice.
//
// The width may change with every call, so it is no constant. Threads take aligned vectors, of
// which a row's first and last may reach into its neighbours.
#include "../common/interface.h"

BEGIN_FAMILY(softmax);

BEGIN_CONSTANTS;  // TYPE is the result's
CONSTANT(3, bool, LOGARITHM, false);
CONSTANT(4, uint, INPUT, FLOAT32);
CONSTANT(5, bool, BACKWARD, false);
CONSTANT(6, uint, QUADS, 1);     // in a vector
CONSTANT(7, uint, BATCH, 2);     // vectors that a thread loads at once
CONSTANT(8, uint, SHUFFLED, 1);  // the lanes of a full subgroup, or 1
END_CONSTANTS;

// Tensors are contiguous and start at a vector.
struct Parameters {
  Address values;    // in backward, the result of forward
  Address gradient;  // of that result, with its type
  Address result;
  uint rows;
  uint width;
  uint lanes;  // a power of two
};
SHADER(softmax, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/floats.glsl"
// After floats.glsl
#include "../common/functions.glsl"

PUSH_CONSTANTS(Parameters);

const uint ITEMS = 4 * QUADS;

shared vec2 exchange[2][THREADS];
uint turn = 0;

uint thread;
uint lane;
uint64_t first_item;  // of the row's first vector
uint skew;
uint vectors;
uvec4 held_values[BATCH];
uvec4 held_gradients[BATCH];

uvec4 load_vector(uint type, Address tensor, uint vector) {
  uint bytes = type == FLOAT32 ? 4 : 2;
  return load_unit(at(tensor + first_item * bytes, vector, ITEMS * bytes), ITEMS * bytes);
}

uvec4 places(uint vector, uint quad) {
  return vector * ITEMS + 4 * quad - skew + uvec4(0, 1, 2, 3);
}

bool is_whole(uint vector) {
  uint place = vector * ITEMS - skew;
  return place < p.width && place + ITEMS <= p.width;
}

// x, with `outside` for the elements of other rows.
vec4 own(vec4 x, uint vector, uint quad, float outside) {
  [[dont_flatten]] if (is_whole(vector))
    return x;
  return mix(vec4(outside), x, lessThan(places(vector, quad), uvec4(p.width)));
}

vec4 exponentials(vec4 x, float largest) {
  return exp2(rounded_difference(x, largest) * LOG2_E);
}

// Forward keeps the largest value and the sum relative to that. Backward keeps a plain sum.
vec2 merge(vec2 a, vec2 b) {
  if (BACKWARD) return a + b;
  float largest = max(a.x, b.x);
  vec4 factors = exponentials(vec2(a.x, b.x).xyxy, largest);
  precise float sum = a.y * factors.x + b.y * factors.y;
  return vec2(largest, sum);
}

vec2 add_vector(vec2 sums, uint vector, uvec4 values, uvec4 gradients) {
  if (!BACKWARD) {
    vec4 x[QUADS];
    float largest = sums.x;
    [[unroll]] for (uint q = 0; q < QUADS; ++q) {
      x[q] = own(get_quad(INPUT, values, q), vector, q, -FLOAT_INFINITY);
      largest = max(largest, max_of(x[q]));
    }
    float sum = sums.y * exponentials(vec4(sums.x), largest).x;
    [[unroll]] for (uint q = 0; q < QUADS; ++q)
      sum += sum_of(exponentials(x[q], largest));
    return vec2(largest, sum);
  }
  [[unroll]] for (uint q = 0; q < QUADS; ++q) {
    vec4 g = get_quad(INPUT, gradients, q);
    sums.y += sum_of(own(LOGARITHM ? g : g * get_quad(INPUT, values, q), vector, q, 0));
  }
  return sums;
}

void load_batch(uint first) {
  [[unroll]] for (uint b = 0; b < BATCH; ++b) {
    uint vector = min(first + b * p.lanes, max(vectors, 1) - 1);
    held_values[b] = load_vector(INPUT, p.values, vector);
    held_gradients[b] = BACKWARD ? load_vector(INPUT, p.gradient, vector) : uvec4(0);
  }
}

// Runs `statement` on each of a thread's vectors of the row. The first batch is held before it, and
// with `again`, after it too.
#define FOR_OWN_VECTORS(again, statement)                                                 \
  [[dont_unroll]] for (uint first = lane; first < vectors;) {                             \
    [[unroll]] for (uint b = 0; b < BATCH; ++b) {                                         \
      uint vector = first + b * p.lanes;                                                  \
      if (vector < vectors) statement;                                                    \
    }                                                                                     \
    bool is_only = first == lane;                                                         \
    first += BATCH * p.lanes;                                                             \
    if (first < vectors || again && !is_only) load_batch(first < vectors ? first : lane); \
  }

// Every lane gets the same bits.
vec2 over_row() {
  vec2 sums = vec2(BACKWARD ? 0 : -FLOAT_MAX, 0);
  FOR_OWN_VECTORS(true, sums = add_vector(sums, vector, held_values[b], held_gradients[b]));
  [[unroll]] for (uint gap = 1; gap < SHUFFLED; gap *= 2) {
    if (gap < p.lanes) sums = merge(sums, subgroupShuffleXor(sums, gap));
  }
  // Two buffers in turn, so that a step needs one barrier.
  for (uint gap = SHUFFLED; gap < p.lanes; gap *= 2, turn ^= 1) {
    exchange[turn][thread] = sums;
    barrier();
    sums = merge(sums, exchange[turn][thread ^ gap]);
  }
  return sums;
}

vec4 result_of(vec4 x, vec4 g, vec2 sums) {
  if (BACKWARD) return LOGARITHM ? g - exp2(x * LOG2_E) * sums.y : x * (g - sums.y);
  return LOGARITHM ? rounded_difference(x, sums.x) - sums.y : exponentials(x, sums.x) * sums.y;
}

void write_vector(vec2 sums, uint vector, uvec4 values, uvec4 gradients) {
  uvec4 bits = uvec4(0);
  [[unroll]] for (uint q = 0; q < QUADS; ++q) {
    set_quad(bits, q, result_of(get_quad(INPUT, values, q), get_quad(INPUT, gradients, q), sums));
  }
  Address address = at(p.result + first_item * ITEM_BYTES, vector, ITEMS * ITEM_BYTES);
  [[dont_flatten]] if (is_whole(vector)) {
    store_unit(address, ITEMS * ITEM_BYTES, bits);
    return;
  }
  [[dont_unroll]] for (uint i = 0; i < ITEMS; ++i) {
    if (vector * ITEMS - skew + i < p.width) store_unit(address + i * ITEM_BYTES, ITEM_BYTES, bits);
    bits = TYPE == FLOAT32 ? bits.yzwx : bits >> 16 | bits.yzwx << 16;
  }
}

void main() {
  thread = THREAD_INDEX(SHUFFLED > 1);
  lane = thread & p.lanes - 1;
  uint row = group_index() * (THREADS / p.lanes) + thread / p.lanes;
  // A thread with no row still meets the barriers.
  bool exists = row < p.rows;
  row = min(row, p.rows - 1);
  skew = row * p.width % ITEMS;
  first_item = uint64_t(row) * p.width - skew;
  vectors = exists ? ceil_div(skew + p.width, ITEMS) : 0;
  load_batch(lane);
  vec2 sums = over_row();
  if (!BACKWARD) sums.y = LOGARITHM ? logarithm(sums.y) : quotient(1, sums.y);
  FOR_OWN_VECTORS(false, write_vector(sums, vector, held_values[b], held_gradients[b]));
}
#endif
