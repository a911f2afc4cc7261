// A depthwise convolution along contiguous rows, [batch, channel, position], with a stride of 1:
//
//   y[t] = bias + sum over taps j of weight[j] x[t + j dilation - padding]
//
// A thread takes one aligned vector of all of y, whose rows may have any length. With FLIPPED it
// takes the taps from the last, which gives x's gradient. With OF_WEIGHTS, y is the gradient, and
// SHARERS threads take a piece of a row; each leaves its own sums, [tap, bias], for the host to
// add.
#include "../common/groups.h"

BEGIN_FAMILY(depthwise);

const uint SHARERS = 8;
const uint PIECE_VECTORS = 16 * SHARERS;

BEGIN_CONSTANTS;
CONSTANT(3, uint, TAPS, 4);  // neighbours that share their loads: all of them, or 1
CONSTANT(4, bool, FLIPPED, false);
CONSTANT(5, bool, OF_WEIGHTS, false);
CONSTANT(6, bool, BIASED, false);
END_CONSTANTS;

struct Parameters {
  Address x;
  Address y;
  Address weight;
  Address bias;
  Address sums;  // float32 [row, piece, sharer, taps + 1]
  Groups groups;
  uint rows;
  uint channels;
  uint x_length;
  uint y_length;
  uint taps;
  uint dilation;
  int padding;
};
SHADER(depthwise, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/floats.glsl"

PUSH_CONSTANTS(Parameters);

#define FOR(i, count) [[unroll]] for (uint i = 0; i < (count); ++i)

const uint WINDOW = VECTOR_ITEMS + TAPS - 1;
const uint WORDS = (WINDOW * ITEM_BYTES + 3) / 4;
const uint VECTORS = (WINDOW * ITEM_BYTES + 31 - ITEM_BYTES) / 16;

float window[WINDOW];

// A row's elements from `first` on, with zeros outside it. Aligned vectors are shifted into place.
void load_window(Address rows, uint row, uint length, int first) {
  Address start = at(rows, row, length * ITEM_BYTES);
  uint lead = uint(start) & 15u;
  int from = int(lead) + first * int(ITEM_BYTES);
  int last = int(lead + length * ITEM_BYTES - 1) >> 4;
  uint words[4 * VECTORS + 4];
  FOR(i, 4) words[4 * VECTORS + i] = 0;
  FOR(v, VECTORS) {
    uvec4 bits = Vector(at(start - lead, clamp((from >> 4) + int(v), 0, last), 16)).value;
    FOR(i, 4) words[4 * v + i] = bits[i];
  }
  FOR(i, WORDS + 2) words[i] = (from & 8) != 0 ? words[i + 2] : words[i];
  FOR(i, WORDS + 1) words[i] = (from & 4) != 0 ? words[i + 1] : words[i];
  FOR(i, TYPE == FLOAT32 ? 0 : WORDS) {
    words[i] = (from & 2) != 0 ? words[i] >> 16 | words[i + 1] << 16 : words[i];
  }
  FOR(i, WINDOW) {
    window[i] =
        TYPE == FLOAT32 ? uintBitsToFloat(words[i]) : unpack_pair(TYPE, words[i / 2])[i % 2];
  }
  [[dont_flatten]] if (first < 0 || first + int(WINDOW) > int(length)) {
    FOR(i, WINDOW) window[i] = uint(first) + i < length ? window[i] : 0;
  }
}

void load_inputs(uint row, int position, uint tap) {
  load_window(p.x, row, p.x_length, position + int(tap * p.dilation) - p.padding);
}

void convolve(uint vector) {
  uint first = vector * VECTOR_ITEMS;
  uint total = p.rows * p.y_length;
  if (first >= total) return;
  mat2x4 items = mat2x4(0);
  // A later row overwrites the elements from its own start on.
  for (uint row = first / p.y_length; row < p.rows && row * p.y_length < first + VECTOR_ITEMS;
       ++row) {
    int position = int(first - row * p.y_length);
    uint channel = row % p.channels;
    float sums[VECTOR_ITEMS];
    float bias = BIASED ? load_float(TYPE, p.bias, channel) : 0;
    FOR(i, VECTOR_ITEMS) sums[i] = bias;
    [[dont_unroll]] for (uint tap = 0; tap < (TAPS > 1 ? 1 : p.taps); ++tap) {
      float weights[TAPS];
      FOR(j, TAPS) {
        weights[j] = load_float(TYPE, p.weight,
                                channel * p.taps + (FLIPPED ? p.taps - 1 - tap - j : tap + j));
      }
      load_inputs(row, position, tap);
      FOR(j, TAPS) FOR(i, VECTOR_ITEMS) sums[i] = fma(weights[j], window[i + j], sums[i]);
    }
    FOR(i, VECTOR_ITEMS)
    items[i / 4][i % 4] = position + int(i) >= 0 ? sums[i] : items[i / 4][i % 4];
  }
  if (first + VECTOR_ITEMS > total) {
    FOR(i, VECTOR_ITEMS) if (first + i < total) store_float(p.y, first + i, items[i / 4][i % 4]);
    return;
  }
  uvec4 bits = uvec4(0);
  FOR(quad, VECTOR_QUADS) set_quad(bits, quad, items[quad]);
  Vector(at(p.y, vector, 16)).value = bits;
}

void sum_for_weights(uint thread) {
  uint pieces = ceil_div(p.y_length, PIECE_VECTORS * VECTOR_ITEMS);
  uint row = thread / SHARERS / pieces;
  if (row >= p.rows) return;
  uint start = thread / SHARERS % pieces * PIECE_VECTORS * VECTOR_ITEMS;
  uint end = min(start + PIECE_VECTORS * VECTOR_ITEMS, p.y_length);
  Address own = at(p.sums, thread, 4 * (p.taps + 1));
  [[dont_unroll]] for (uint tap = 0; tap < (TAPS > 1 ? 1 : p.taps); ++tap) {
    float sums[TAPS + 1];
    FOR(j, TAPS + 1) sums[j] = 0;
    [[dont_unroll]] for (uint position = start + thread % SHARERS * VECTOR_ITEMS; position < end;
                         position += SHARERS * VECTOR_ITEMS) {
      float slopes[VECTOR_ITEMS];
      load_window(p.y, row, p.y_length, int(position));
      FOR(i, VECTOR_ITEMS) sums[TAPS] += slopes[i] = window[i];
      load_inputs(row, int(position), tap);
      FOR(i, VECTOR_ITEMS) {
        // Past y's end, x may be infinite.
        if (position + i < end) FOR(j, TAPS) sums[j] = fma(slopes[i], window[i + j], sums[j]);
      }
    }
    FOR(j, TAPS) Float(own + 4 * (tap + j)).value = sums[j];
    Float(own + 4 * p.taps).value = sums[TAPS];
  }
}

void main() {
  if (group_index() >= p.groups.count) return;
  uint thread = (p.groups.first + group_index()) * THREADS + gl_LocalInvocationIndex;
  if (OF_WEIGHTS) {
    sum_for_weights(thread);
  } else {
    convolve(thread);
  }
}
#endif
