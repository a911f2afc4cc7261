// result = y w for y = x / sqrt(mean(x^2) + epsilon) and w = weight_offset + weight, or the
// gradients of that. Backward works out the mean again, so that forward saves nothing.
//
// A team of LANES threads holds a row in registers. A workgroup's teams take `turns` rows each,
// which together are a bundle, and sum the bundle's part of the weight's gradient as they go.
// Grid: [bundle, slice].
#include "rms_norm.h"
#include "../common/floats.glsl"
#include "../common/rows.glsl"
// After floats.glsl
#include "../common/row_items.glsl"
#include "../common/hadamard.glsl"

PUSH_CONSTANTS(Parameters);

const uint TEAMS = THREADS / LANES;
const bool TWO_INPUTS = BACKWARD || ADDS;
const uint TEAM_PARTS = LANES / SHUFFLED;

// Two in turn, so that a row needs one barrier.
shared vec2 exchange[2][THREADS / SHUFFLED];
shared vec4 gathered[WEIGHT_GRADIENT ? THREADS : 1];

uint thread;

// Every thread of the team gets the same bits.
vec2 over_team(vec2 sums, uint turn) {
  [[unroll]] for (uint step = 1; step < SHUFFLED; step *= 2)
    sums += subgroupShuffleXor(sums, step);
  if (TEAM_PARTS == 1) return sums;
  if (thread % SHUFFLED == 0) exchange[turn % 2][thread / SHUFFLED] = sums;
  barrier();
  sums = vec2(0);
  [[unroll]] for (uint i = 0; i < TEAM_PARTS; ++i)
    sums += exchange[turn % 2][thread / LANES * TEAM_PARTS + i];
  return sums;
}

Items load(Address row, uint vector) {
  return load_items(TYPE, row, vector, p.width, WHOLE_VECTORS);
}

Items weights_at(uint vector) {
  return load_items(WEIGHT_TYPE, p.weight, vector, p.width, WHOLE_VECTORS) + p.weight_offset;
}

vec2 sums_of(Items x, Items upstream, Items weights) {
  return vec2(dot_of(x, x), BACKWARD ? dot_of(matrixCompMult(upstream, weights), x) : 0);
}

void store_part(uint bundle, uint vector, Items own) {
  uint line = ceil_div(p.width, 8) * 8;
  FOR_QUADS(q) {
    vec4 total = own[q];
    if (TEAMS > 1) {
      barrier();
      gathered[thread] = total;
      barrier();
      for (uint i = thread + LANES; thread < LANES && i < THREADS; i += LANES) total += gathered[i];
    }
    uint column = vector * VECTOR_ITEMS + 4 * q;
    if (thread < LANES && column < line)
      Vector(p.parts + (uint64_t(bundle) * line + column) * 4).value = floatBitsToUint(total);
  }
}

void main() {
  thread = THREAD_INDEX(SHUFFLED > 1);
  uint bundle = group_index() / SLICES;
  uint first_row = bundle * p.turns * TEAMS;
  if (first_row >= p.rows) return;
  uint lane = thread % LANES;
  uint first = group_index() % SLICES * HELD * LANES + lane;

  Items weights[HELD];
  Items weight_sums[HELD];
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    weights[i] = weights_at(first + i * LANES);
    weight_sums[i] = Items(0);
  }
  [[dont_unroll]] for (uint turn = 0; turn < (WEIGHT_GRADIENT ? p.turns : 1); ++turn) {
    // A team with no row still meets the barriers.
    uint row = first_row + turn * TEAMS + thread / LANES;
    Address x_row = row_address(p.x, min(row, p.rows - 1));
    Address upstream_row = TWO_INPUTS ? row_address(p.upstream, min(row, p.rows - 1)) : x_row;
    Items x[HELD];
    Items upstream[HELD];
    [[unroll]] for (uint i = 0; i < HELD; ++i) {
      x[i] = load(x_row, first + i * LANES);
      upstream[i] = TWO_INPUTS ? load(upstream_row, first + i * LANES) : x[i];
    }
    uint64_t start = uint64_t(row) * p.width * ITEM_BYTES;
    // A team with no row stores nothing.
    uint width = row < p.rows ? p.width : 0;
    [[unroll]] for (uint i = 0; ADDS && i < HELD; ++i) {
      x[i] = as_stored(x[i] + upstream[i]);
      store_items(p.parts + start, first + i * LANES, width, true, x[i]);
    }
    vec2 sums = vec2(0);
    [[unroll]] for (uint i = 0; SLICES == 1 && i < HELD; ++i)
      sums += sums_of(x[i], upstream[i], weights[i]);
    [[dont_unroll]] for (uint v = lane; SLICES > 1 && v * VECTOR_ITEMS < p.width; v += LANES)
      sums += sums_of(load(x_row, v), load(upstream_row, v), weights_at(v));
    vec2 means = over_team(sums, turn) / float(p.width);
    float scale = inversesqrt(means.x + p.epsilon);

    [[unroll]] for (uint i = 0; i < HELD; ++i) {
      if (ROTATION == 0 && row >= p.rows) continue;
      Items y = x[i] * scale;
      if (WEIGHT_GRADIENT) weight_sums[i] += matrixCompMult(upstream[i], y);
      y = BACKWARD ? (matrixCompMult(upstream[i], weights[i]) - y * (means.y * scale)) * scale
                   : matrixCompMult(y, weights[i]);
      store_items(p.result + start, first + i * LANES, width, WHOLE_VECTORS, y);
      if (ROTATION > 0)
        store_items(p.rotated + start, first + i * LANES, width, true,
                    rotated(as_stored(y), thread));
    }
  }
  [[unroll]] for (uint i = 0; WEIGHT_GRADIENT && i < HELD; ++i)
    store_part(bundle, first + i * LANES, weight_sums[i]);
}
