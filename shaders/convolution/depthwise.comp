// A depthwise convolution along contiguous rows, [batch, channel, position], with a stride of 1:
//
//   y[t] = bias + sum over taps j of weight[j] x[t + j dilation - padding]
//
// SHARERS threads take a piece of a row. They take y's aligned vectors where no padding is under
// the taps, and the other positions one by one. With FLIPPED they take the taps from the last,
// which gives x's gradient. With OF_WEIGHTS, y is the gradient, and they leave the piece's sums
// for the host to add.
#include "../common/groups.h"

BEGIN_FAMILY(depthwise);

const uint SHARERS = 16;
const uint PIECE_VECTORS = 128;  // the last piece takes the rest

BEGIN_CONSTANTS;
CONSTANT(3, uint, TAPS, 4);  // neighbours that share their loads: all of them, or 1
CONSTANT(4, bool, FLIPPED, false);
CONSTANT(5, bool, OF_WEIGHTS, false);
CONSTANT(6, bool, BIASED, false);
CONSTANT(7, uint, TURNS, 4);  // the vectors that a thread loads before it uses any
END_CONSTANTS;

struct Parameters {
  Address x;
  Address y;
  Address weight;
  Address bias;
  Address sums;  // float32 [row, piece, taps + 1], the last of the bias
  Groups groups;
  uint rows;
  uint channels;
  uint pieces;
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

#define FOR_TAPS(tap) [[dont_unroll]] for (uint tap = 0; tap < (TAPS > 1 ? 1 : p.taps); ++tap)
#define FOR_VECTORS(vector)                                                 \
  [[dont_unroll]] for (uint vector = own_vectors.x; vector < own_vectors.y; \
                       vector += TURNS * SHARERS)
#define FOR_EDGES(edge)                                                                       \
  [[dont_unroll]] for (uint edge = piece * SHARERS + sharer; edge < p.y_length - inner_items; \
                       edge += p.pieces * SHARERS)

const uint WINDOW = VECTOR_ITEMS + TAPS - 1;
const uint WORDS = (WINDOW * ITEM_BYTES + 3) / 4;
const uint LOADED = (WINDOW * ITEM_BYTES + 7 - ITEM_BYTES) / 4;

shared float parts[OF_WEIGHTS ? THREADS * (TAPS + 1) : 1];

uint row, piece, sharer;
Address x_row, y_row;
uint inner_first, inner_items;  // the positions that go by vectors
uvec2 own_vectors;
uint words[TURNS * (WORDS + 1)];

void find_piece(uint team) {
  row = min(team / p.pieces, p.rows - 1);
  piece = team % p.pieces;
  x_row = at(p.x, row, p.x_length * ITEM_BYTES);
  y_row = at(p.y, row, p.y_length * ITEM_BYTES);
  uint unpadded = uint(max(p.padding, 0));
  inner_first = unpadded + (0 - uint(y_row) / ITEM_BYTES - unpadded) % VECTOR_ITEMS;
  int end = min(int(p.y_length), int(p.x_length - (p.taps - 1) * p.dilation) + p.padding);
  uint vectors = uint(max(end - int(inner_first), 0)) / VECTOR_ITEMS;
  inner_items = vectors * VECTOR_ITEMS;
  uint first = piece * PIECE_VECTORS;
  own_vectors =
      uvec2(first + sharer, piece + 1 < p.pieces ? min(first + PIECE_VECTORS, vectors) : vectors);
}

// A turn past the end repeats the first.
uint vector_of(uint first, uint turn) {
  return first + turn * SHARERS < own_vectors.y ? first + turn * SHARERS : first;
}

Address y_vector(uint vector) {
  return at(y_row + inner_first * ITEM_BYTES, vector, 16);
}

Address window_start(uint tap) {
  return at(x_row, inner_first + tap * p.dilation - p.padding, ITEM_BYTES);
}

void load_windows(uint first, uint tap) {
  uint lead = TYPE == FLOAT32 ? 0 : uint(window_start(tap)) & 2u;
  FOR(turn, TURNS) {
    Address start = at(window_start(tap) - lead, vector_of(first, turn), 16);
    FOR(i, LOADED) {
      uint offset = i < WORDS ? 4 * i : 4 * i - 4 + 2 * lead;  // no word past the window is read
      words[turn * (WORDS + 1) + i] = floatBitsToUint(Float(start + offset).value);
    }
  }
}

float window_item(uint turn, uint tap, uint i) {
  uint index = turn * (WORDS + 1) + i * ITEM_BYTES / 4;
  if (TYPE == FLOAT32) return uintBitsToFloat(words[index]);
  uint next = i / 2 + 1 < LOADED ? words[index + 1] : 0;
  uint64_t both = packUint2x32(uvec2(words[index], next));
  return unpack_pair(TYPE, uint(both >> (uint(window_start(tap)) & 2u) * 8))[i % 2];
}

uint edge_position(uint edge) {
  return edge < inner_first ? edge : edge + inner_items;
}

float input_at(uint position, uint tap) {
  uint index = position + tap * p.dilation - p.padding;
  float x = load_float(TYPE, x_row, min(index, p.x_length - 1));
  return index < p.x_length ? x : 0;
}

float weight_at(uint tap) {
  return load_float(TYPE, p.weight, row % p.channels * p.taps + (FLIPPED ? p.taps - 1 - tap : tap));
}

void convolve() {
  float bias = BIASED ? load_float(TYPE, p.bias, row % p.channels) : 0;
  float weights[TAPS];
  FOR(j, TAPS) weights[j] = weight_at(j);
  FOR_VECTORS(first) {
    vec4 sums[TURNS * VECTOR_QUADS];
    FOR(i, TURNS * VECTOR_QUADS) sums[i] = vec4(bias);
    FOR_TAPS(tap) {
      if (TAPS == 1) weights[0] = weight_at(tap);
      load_windows(first, tap);
      FOR(turn, TURNS) FOR(j, TAPS) FOR(i, VECTOR_ITEMS) {
        uint quad = turn * VECTOR_QUADS + i / 4;
        sums[quad][i % 4] = fma(weights[j], window_item(turn, tap, i + j), sums[quad][i % 4]);
      }
    }
    FOR(turn, TURNS) {
      uvec4 bits = uvec4(0);
      FOR(quad, VECTOR_QUADS) set_quad(bits, quad, sums[turn * VECTOR_QUADS + quad]);
      Vector(y_vector(vector_of(first, turn))).value = bits;
    }
  }
  FOR_EDGES(edge) {
    float sum = bias;
    FOR_TAPS(tap) FOR(j, TAPS) {
      sum =
          fma(TAPS > 1 ? weights[j] : weight_at(tap), input_at(edge_position(edge), tap + j), sum);
    }
    store_float(y_row, edge_position(edge), sum);
  }
}

void sum_own_products(uint tap) {
  float sums[TAPS + 1];
  FOR(j, TAPS + 1) sums[j] = 0;
  FOR_VECTORS(first) {
    uvec4 slopes[TURNS];
    FOR(turn, TURNS) slopes[turn] = Vector(y_vector(vector_of(first, turn))).value;
    load_windows(first, tap);
    FOR(turn, TURNS) FOR(j, TAPS + 1) {
      float sum = sums[j];
      FOR(i, VECTOR_ITEMS) {
        float x = j < TAPS ? window_item(turn, tap, i + min(j, TAPS - 1)) : 1;
        sum = fma(get_quad(slopes[turn], i / 4)[i % 4], x, sum);
      }
      sums[j] = first + turn * SHARERS < own_vectors.y ? sum : sums[j];
    }
  }
  FOR_EDGES(edge) {
    float slope = load_float(TYPE, y_row, edge_position(edge));
    FOR(j, TAPS) sums[j] = fma(slope, input_at(edge_position(edge), tap + j), sums[j]);
    sums[TAPS] += slope;
  }
  FOR(j, TAPS + 1) parts[j * THREADS + gl_LocalInvocationIndex] = sums[j];
}

void sum_for_weights(uint team, bool stores) {
  FOR_TAPS(tap) {
    sum_own_products(tap);
    barrier();
    for (uint j = sharer; stores && j <= TAPS; j += SHARERS) {
      float sum = 0;
      FOR(i, SHARERS) sum += parts[j * THREADS + gl_LocalInvocationIndex - sharer + i];
      Float(at(p.sums, team, 4 * (p.taps + 1)) + 4 * (j < TAPS ? tap + j : p.taps)).value = sum;
    }
    barrier();
  }
}

void main() {
  if (group_index() >= p.groups.count) return;
  uint team =
      (p.groups.first + group_index()) * (THREADS / SHARERS) + gl_LocalInvocationIndex / SHARERS;
  sharer = gl_LocalInvocationIndex % SHARERS;
  find_piece(team);
  if (OF_WEIGHTS) {
    sum_for_weights(team, team < p.rows * p.pieces);
  } else if (team < p.rows * p.pieces) {
    convolve();
  }
}
#endif
