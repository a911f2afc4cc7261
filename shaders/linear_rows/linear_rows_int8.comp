// frame.glsl for int8_linear, with the bits of its other kernels. See int8/linear.glsl.
//
// Each workgroup quantizes the rows for itself. They are whole units, and fit TILE_K. RUN is a
// unit.
#include "inputs.glsl"
#include "outputs.glsl"
#include "../int8/codes.glsl"
#include "../int8/correction.glsl"
#include "../int8/dot.glsl"

#define Sum int
#define Sums ivec4
const uint SUM_ROWS = TILE_M + 1;  // the last sums the weight's codes
const uint HELD = (UNITS + THREADS - 1) / THREADS;

shared uvec4 staged[TILE_M * UNITS];
shared Range ranges[TILE_M];
shared vec2 row_terms[TILE_M];
shared int row_sums[TILE_M];

Sums sums[SUM_ROWS];
vec2 weight_terms[2];
uvec4 held[HELD * UNIT_VECTORS];

void start() {
  if (thread < TILE_M) {
    ranges[thread] = NO_RANGE;
    row_sums[thread] = 0;
  }
}

void fetch_weight_terms() {
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    Part part = parts[i / 2];
    uint row = part.first_row + min(own.columns[i / 2], part.n - 1);
    if (own.exists) weight_terms[i / 2][i % 2] = Float(at(part.terms[i % 2], row, 4)).value;
  }
}

// With the sums of hadamard.glsl. A block's units lie in one subgroup.
Unit rotated(Unit x) {
  [[unroll]] for (uint q = 0; q < 4; ++q) {
    vec4 y = x[q] / float(1u << findMSB(ROTATION) / 2);
    y = y.xxzz + y.yyww * vec4(1, -1, 1, -1);
    x[q] = y.xyxy + y.zwzw * vec4(1, 1, -1, -1);
  }
  if (ROTATION >= UNIT) {
    x = Unit(x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]);
    x = Unit(x[0] + x[2], x[1] + x[3], x[0] - x[2], x[1] - x[3]);
  }
  [[dont_unroll]] for (uint gap = 1; gap < ROTATION / UNIT; gap *= 2) {
    vec4 own_sign = vec4((thread & gap) != 0 ? -1 : 1);
    [[unroll]] for (uint q = 0; q < 4; ++q)
      x[q] = fma(own_sign, x[q], subgroupShuffleXor(x[q], gap));
  }
  return x;
}

void hold_row(uint row) {
  Range range = NO_RANGE;
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint unit = i * THREADS + thread;
    Unit x = input_unit(row, unit);
    uvec4 given[4] = fetched_input;
    if (PREFETCH && i + 1 < HELD) fetch_unit(row, unit + THREADS);
    if (unit / SHUFFLED * SHUFFLED * UNIT >= depth) continue;
    if (ROTATION > 0) x = rotated(rounded(x));
    [[unroll]] for (uint v = 0; v < UNIT_VECTORS; ++v) {
      uvec4 vector = given[v];
      if (NORMALIZES || ROTATION > 0 || !WHOLE_VECTORS)
        FOR_QUADS(q) set_quad(vector, q, x[v * VECTOR_QUADS + q]);
      held[i * UNIT_VECTORS + v] = vector;
      if (unit * UNIT < depth) widen(range, vector);
    }
  }
  [[dont_unroll]] for (uint step = 1; step < SHUFFLED; step *= 2) {
    range = Range(max(range.signed_max, subgroupShuffleXor(range.signed_max, step)),
                  max(range.unsigned_max, subgroupShuffleXor(range.unsigned_max, step)),
                  min(range.unsigned_min, subgroupShuffleXor(range.unsigned_min, step)));
  }
  if (thread % SHUFFLED != 0) return;
  atomicMax(ranges[row].signed_max, range.signed_max);
  atomicMax(ranges[row].unsigned_max, range.unsigned_max);
  atomicMin(ranges[row].unsigned_min, range.unsigned_min);
}

// The same codes as quantize_pack_int8.comp's, and zeros after them. It gives their sum.
int stage_codes(uint row, Quantizer quantizer, bool plain) {
  int sum = 0;
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint unit = i * THREADS + thread;
    uvec4 codes = uvec4(0);
    if (unit * UNIT < depth && !quantizer.blank) {
      [[unroll]] for (uint v = 0; v < UNIT_VECTORS; ++v) {
        uvec2 words = codes_of(held[i * UNIT_VECTORS + v], VECTOR_ITEMS, quantizer, plain, sum);
        FOR_QUADS(q) codes[v * VECTOR_QUADS + q] = words[q];
      }
    }
    if (unit < UNITS) staged[row * UNITS + unit] = codes;
  }
  return sum;
}

void stage_row(uint row) {
  vec2 ends = ends_of(ranges[row]);
  vec2 terms = scale_for(ends, false);
  if (thread == 0) row_terms[row] = terms;
  Quantizer quantizer = quantizer_for(terms.x, terms.y);
  int sum = subgroupAdd(is_plain(quantizer, ends) ? stage_codes(row, quantizer, true)
                                                  : stage_codes(row, quantizer, false));
  if (subgroupElect()) atomicAdd(row_sums[row], sum);
}

void stage(uint start) {
  if (PREFETCH) fetch_weight_terms();
  [[dont_unroll]] for (uint row = 0; row < rows; ++row) {
    hold_row(row);
    if (PREFETCH && TILE_M > 1) fetch_unit(row + 1, thread);
    barrier();
    stage_row(row);
  }
}

// A tile has two runs of each row, and then the next row's. So a thread keeps to one column, and
// eight neighbours read a cache line.
uvec2 place_of_run(uint i) {
  uint lane = thread % LANES;
  return uvec2(lane / 2 % 4, lane & ~6u | 2 * i);
}

void multiply(Run runs[4], uint step) {
  [[unroll]] for (uint row = 0; row < SUM_ROWS; ++row) {
    int sum = 0;
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      uint run = step + place_of_run(i).y;
      uvec4 codes = row < TILE_M ? staged[min(row, TILE_M - 1) * UNITS + run]
                                 : ONES * uint(run * RUN < depth);
      sum = add_dot(sum, codes, runs[i].codes);
    }
    sums[row] += sum * ivec4(equal(uvec4(0, 1, 2, 3), place_of_run(0).xxxx));
  }
}

vec2 results_of(Sums products, Sums weight_sums) {
  if (!PREFETCH) fetch_weight_terms();
  vec4 x = vec4(row_terms[own.row], row_sums[own.row], 0);
  vec2 results;
  [[unroll]] for (uint i = 0; i < 2; ++i)
    results[i] =
        corrected(x, vec4(weight_terms[i], weight_sums[i], own.addends[i]), products[i], depth);
  return results;
}

#include "frame.glsl"
