// result = y w + bias, for y = c / sqrt(mean(c^2) + epsilon) and w = weight_offset + weight, or the
// gradients of that. c is x, less its mean if the includer defines CENTERED as true. Unless it is
// SAVED, backward works out mean(c^2) again.
//
// A team of LANES threads holds a row in registers. A workgroup's teams take `turns` rows each,
// which together are a bundle, and sum the bundle's part of the parameters' gradients as they go.
#include "parameters.h"
#include "../common/floats.glsl"
#include "../common/rows.glsl"
// After floats.glsl
#include "../common/functions.glsl"
#include "../common/row_items.glsl"
// After row_items.glsl
#include "../common/hadamard.glsl"
#include "rms.glsl"

PUSH_CONSTANTS(Parameters);

const uint TEAMS = THREADS / LANES;
const bool TWO_INPUTS = BACKWARD || ADDS || ADDS_AFTER;
const bool IS_RMS_FORWARD = !CENTERED && !BACKWARD;
const uint TEAM_PARTS = LANES / SHUFFLED;
const uint SLICE = HELD * LANES;

// Two in turn, so that a sum needs one barrier.
shared vec2 exchange[2][THREADS / SHUFFLED];
shared vec4 gathered[GRADIENTS > 0 ? THREADS : 1];

uint thread;
uint side = 0;
Address x_row, upstream_row;
Items x[HELD];
Items upstream[HELD];
Items weights[HELD];
Items weight_sums[HELD];
Items bias_sums[HELD];

// Every thread of the team gets the same bits.
vec2 over_team(vec2 sums) {
  [[unroll]] for (uint step = 1; step < SHUFFLED; step *= 2)
    sums += subgroupShuffleXor(sums, step);
  if (TEAM_PARTS == 1) return sums;
  side ^= 1;
  if (thread % SHUFFLED == 0) exchange[side][thread / SHUFFLED] = sums;
  barrier();
  sums = vec2(0);
  [[unroll]] for (uint i = 0; i < TEAM_PARTS; ++i)
    sums += exchange[side][thread / LANES * TEAM_PARTS + i];
  return sums;
}

Items load(uint type, Address row, uint vector) {
  return type == ABSENT ? Items(0) : load_items(type, row, vector, p.width, WHOLE_VECTORS);
}

// Runs `statement` on each `vector` that a thread has of a slice, which is the `i`th that it holds.
#define FOR_HELD(slice, statement)                    \
  [[unroll]] for (uint i = 0; i < HELD; ++i) {        \
    uint vector = slice + i * LANES + thread % LANES; \
    statement;                                        \
  }

void load_weights(uint slice) {
  FOR_HELD(slice, weights[i] = load(WEIGHT_TYPE, p.weight, vector) + p.weight_offset);
}

void load_slice(uint slice) {
  if (WIDE) load_weights(slice);
  FOR_HELD(slice, x[i] = load(TYPE, x_row, vector);
           upstream[i] = TWO_INPUTS ? load(TYPE, upstream_row, vector) : x[i]);
}

// A wide row is read again for each pass over it.
#define FOR_SLICES(statement)                                                                \
  [[dont_unroll]] for (uint slice = 0; slice < (WIDE ? ceil_div(p.width, VECTOR_ITEMS) : 1); \
                       slice += SLICE) {                                                     \
    if (WIDE) load_slice(slice);                                                             \
    statement;                                                                               \
  }

// With zeros past the row's end.
Items centered(uint i, uint vector, float mean) {
  Items c = x[i];
  [[unroll]] for (uint j = 0; CENTERED && j < VECTOR_ITEMS; ++j) {
    if (vector * VECTOR_ITEMS + (WHOLE_VECTORS ? 0 : j) < p.width) c[j / 4][j % 4] -= mean;
  }
  return c;
}

vec2 sums_of(uint i, Items c) {
  Items slopes = matrixCompMult(upstream[i], weights[i]);
  return vec2(BACKWARD && SAVED ? dot_of(slopes, Items(0) + 1) : dot_of(c, c),
              BACKWARD ? dot_of(slopes, c) : 0);
}

void store_part(uint which, uint vector, Items own, bool adds) {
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
    if (thread >= LANES || column >= line) continue;
    Vector part =
        Vector(p.extras[PARTS] + (uint64_t(group_index() * GRADIENTS + which) * line + column) * 4);
    part.value = floatBitsToUint(adds ? total + uintBitsToFloat(part.value) : total);
  }
}

void store_parts(uint slice, bool adds) {
  if (GRADIENTS > 0) FOR_HELD(slice, store_part(0, vector, weight_sums[i], adds));
  if (GRADIENTS > 1) FOR_HELD(slice, store_part(1, vector, bias_sums[i], adds));
  FOR_HELD(slice, weight_sums[i] = bias_sums[i] = Items(0));
}

// `means` are those of `sums_of`. A team with no row has a `width` of 0.
void finish(uint i, uint vector, uint64_t start, uint width, float mean, float scale, vec2 means) {
  if (ROTATION == 0 && width == 0) return;
  Items y = centered(i, vector, mean) * scale;
  if (BACKWARD) {
    weight_sums[i] += matrixCompMult(upstream[i], y);
    bias_sums[i] += upstream[i];
    Items slopes = matrixCompMult(upstream[i], weights[i]);
    y = ((CENTERED ? slopes - means.x : slopes) - y * (means.y * scale)) * scale;
  } else {
    FOR_QUADS(q)
    y[q] = CENTERED ? y[q] * weights[i][q] : rms_weighted(x[i][q], scale, weights[i][q]);
    if (BIAS_TYPE != ABSENT) y += load(BIAS_TYPE, p.extras[BIAS], vector);
  }
  if (ROTATION == 0 || p.result != 0)
    store_items(p.result + start, vector, width, WHOLE_VECTORS, y);
  if (ADDS_AFTER)
    store_items(p.extras[SUM] + start, vector, width, true, as_stored(y) + upstream[i]);
  if (ROTATION > 0)
    store_items(p.extras[ROTATED] + start, vector, width, true, rotated(as_stored(y), thread));
}

void normalize_row(uint row, uint turn) {
  // A team with no row still meets the barriers, and stores nothing.
  uint width = row < p.rows ? p.width : 0;
  row = min(row, p.rows - 1);
  uint64_t start = uint64_t(row) * p.width * ITEM_BYTES;
  x_row = row_address(p.x, row);
  if (TWO_INPUTS) upstream_row = row_address(p.upstream, row);
  if (!WIDE) load_slice(0);
  if (ADDS) {
    FOR_HELD(0, x[i] = as_stored(x[i] + upstream[i]);
             store_items(p.extras[SUM] + start, vector, width, true, x[i]));
  }
  Float saved_mean = Float(at(p.extras[MEANS], row, 4));
  Float saved_scale = Float(at(p.extras[SCALES], row, 4));
  float mean = 0;
  if (CENTERED && BACKWARD) mean = saved_mean.value;
  if (CENTERED && !BACKWARD) {
    FOR_SLICES(FOR_HELD(slice, mean += dot_of(x[i], Items(0) + 1)));
    mean = quotient(over_team(vec2(mean)).x, p.width);
  }
  float scale = BACKWARD && SAVED ? saved_scale.value : 0;
  vec2 means = vec2(0);
  FOR_SLICES(FOR_HELD(slice, means = IS_RMS_FORWARD
                                         ? vec2(add_squares(means.x, x[i]), 0)
                                         : means + sums_of(i, centered(i, vector, mean))));
  means = over_team(means);
  if (!BACKWARD || !SAVED) scale = rms_scale(means.x, p.width, p.epsilon);
  means /= float(p.width);
  if (!BACKWARD && SAVED && width > 0 && thread % LANES == 0) {
    if (CENTERED) saved_mean.value = mean;
    saved_scale.value = scale;
  }
  FOR_SLICES(FOR_HELD(slice, finish(i, vector, start, width, mean, scale, means));
             if (WIDE) store_parts(slice, turn > 0));
}

void main() {
  thread = THREAD_INDEX(SHUFFLED > 1);
  uint first_row = group_index() * p.turns * TEAMS;
  if (first_row >= p.rows) return;
  if (!WIDE) load_weights(0);
  FOR_HELD(0, weight_sums[i] = bias_sums[i] = Items(0));
  [[dont_unroll]] for (uint turn = 0; turn < (GRADIENTS > 0 ? p.turns : 1); ++turn)
    normalize_row(first_row + turn * TEAMS + thread / LANES, turn);
  if (!WIDE) store_parts(0, false);
}
