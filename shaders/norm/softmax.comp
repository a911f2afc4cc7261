// Softmax, its logarithm, layer norm and RMS norm of contiguous rows, or the gradient of their
// input. `lanes` threads share a row. Each holds BATCH vectors in registers. A row that is longer
// than that is read again for each statistic and for the result.
//
// Threads take aligned vectors, of which a row's first and last may reach into its neighbours.
#include "parameters.h"
#include "../common/floats.glsl"
// After floats.glsl
#include "../common/functions.glsl"

PUSH_CONSTANTS(Parameters);

const uint ITEMS = 4 * QUADS;
const bool SOFT = OP == SOFTMAX || OP == LOG_SOFTMAX;

shared vec2 exchange[2][THREADS];
uint turn = 0;

uint thread;
uint lane;
uint64_t first_item;  // of the row's first vector
uint skew;
uint vectors;
// For a softmax, the largest value and the sum of exponentials or its logarithm.
float center;
float scale;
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
  return WHOLE_VECTORS || place < p.width && place + ITEMS <= p.width;
}

// x, with `outside` for the elements of other rows.
vec4 own(vec4 x, uint vector, uint quad, float outside) {
  [[dont_flatten]] if (is_whole(vector))
    return x;
  return mix(vec4(outside), x, lessThan(places(vector, quad), uvec4(p.width)));
}

vec4 parameter(uint type, Address tensor, uint vector, uint quad, float absent) {
  if (type == ABSENT) return vec4(absent);
  uint bytes = type == FLOAT32 ? 16 : 8;
  if (WHOLE_VECTORS) {
    uint index = vector * QUADS + quad;
    return get_quad(type, load_unit(at(tensor, index, bytes), bytes), 0);
  }
  uvec4 i = min(places(vector, quad), p.width - 1);
  return vec4(load_float(type, tensor, i.x), load_float(type, tensor, i.y),
              load_float(type, tensor, i.z), load_float(type, tensor, i.w));
}

vec4 exponentials(vec4 x, float largest) {
  return exp2(rounded_difference(x, largest) * LOG2_E);
}

// A softmax's forward keeps its largest value and the sum relative to that. All else is two sums.
vec2 merge(vec2 a, vec2 b) {
  if (!SOFT || BACKWARD) return a + b;
  float largest = max(a.x, b.x);
  vec4 factors = exponentials(vec2(a.x, b.x).xyxy, largest);
  precise float sum = a.y * factors.x + b.y * factors.y;
  return vec2(largest, sum);
}

vec2 add_vector(vec2 sums, bool centering, uint vector, uvec4 values, uvec4 gradients) {
  if (SOFT && !BACKWARD) {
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
    vec4 x = get_quad(INPUT, values, q);
    if (BACKWARD) {
      vec4 g = get_quad(INPUT, gradients, q) * parameter(WEIGHT, p.weight, vector, q, 1);
      vec4 y = SOFT ? x : (x - center) * scale;
      sums += vec2(sum_of(own(g, vector, q, 0)), sum_of(own(g * y, vector, q, 0)));
    } else {
      sums.x += sum_of(own(centering ? x : (x - center) * (x - center), vector, q, 0));
    }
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
vec2 over_row(bool centering) {
  vec2 sums = vec2(SOFT && !BACKWARD ? -FLOAT_MAX : 0, 0);
  FOR_OWN_VECTORS(true,
                  sums = add_vector(sums, centering, vector, held_values[b], held_gradients[b]));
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

vec4 result_of(vec4 x, vec4 g, vec2 sums, uint vector, uint quad) {
  vec4 weight = parameter(WEIGHT, p.weight, vector, quad, 1);
  if (OP == SOFTMAX) return BACKWARD ? x * (g - sums.y) : exponentials(x, center) * scale;
  if (OP == LOG_SOFTMAX)
    return BACKWARD ? g - exp2(x * LOG2_E) * sums.x : rounded_difference(x, center) - scale;
  vec4 y = (x - center) * scale;
  if (BACKWARD) return (g * weight - (OP == LAYER_NORM ? sums.x : 0) - y * sums.y) * scale;
  return BIAS == ABSENT ? y * weight : y * weight + parameter(BIAS, p.bias, vector, quad, 0);
}

void write_vector(vec2 sums, uint vector, uvec4 values, uvec4 gradients) {
  uvec4 bits = uvec4(0);
  [[unroll]] for (uint q = 0; q < QUADS; ++q) {
    set_quad(bits, q,
             result_of(get_quad(INPUT, values, q), get_quad(INPUT, gradients, q), sums, vector, q));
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
  skew = WHOLE_VECTORS ? 0 : row * p.width % ITEMS;
  first_item = uint64_t(row) * p.width - skew;
  vectors = exists ? ceil_div(skew + p.width, ITEMS) : 0;
  load_batch(lane);

  center = 0;
  if (BACKWARD && !SOFT) {
    if (OP == LAYER_NORM) center = Float(at(p.means, row, 4)).value;
    scale = Float(at(p.scales, row, 4)).value;
  } else if (OP == LAYER_NORM) {
    center = quotient(over_row(true).x, p.width);
  }
  vec2 sums = over_row(false);
  if (!SOFT) sums /= p.width;
  if (SOFT && !BACKWARD) {
    center = sums.x;
    scale = OP == SOFTMAX ? quotient(1, sums.y) : logarithm(sums.y);
  } else if (!BACKWARD) {
    scale = inversesqrt(sums.x + p.epsilon);
    if (exists && lane == 0 && OP == LAYER_NORM) Float(at(p.means, row, 4)).value = center;
    if (exists && lane == 0) Float(at(p.scales, row, 4)).value = scale;
  }
  FOR_OWN_VECTORS(false, write_vector(sums, vector, held_values[b], held_gradients[b]));
}
