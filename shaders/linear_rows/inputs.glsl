// Reads `a` a unit at a time. Every workgroup repeats the norm before it, which costs less than a
// dispatch to wait for.
#include "tile.glsl"
// After tile.glsl
#include "../norm/rms.glsl"

#define Unit mat4
const uint UNIT_VECTORS = UNIT / VECTOR_ITEMS;
const bool NORMALIZES = NORM_LANES > 0;
const uint NORM_PARTS = NORM_LANES / NORM_SHUFFLED;

shared float squares[TILE_M * NORM_PARTS + 1];

// The next unit of `a`, and of the norm's weight.
uvec4 fetched_input[4];
uvec4 fetched_weights[4];
float epsilon;
float weight_offset;

Address row_of_a(uint row) {
  row += first_row;
  return p.a + uint64_t(CHOICES > 1 && !SUMS_CHOICES ? row / max(CHOICES, 1) : row) * p.a_row *
                   ITEM_BYTES;
}

// A place past the end reads the last vector.
void fetch_vectors(out uvec4 vectors[4], uint type, Address row, uint unit) {
  uint items = type == FLOAT32 ? 4 : 8;
  [[unroll]] for (uint v = 0; v < UNIT / items; ++v)
    vectors[v] = Vector(at(row, min(unit * UNIT + v * items, depth - items), 16 / items)).value;
}

void fetch_unit(uint row, uint unit) {
  if (WHOLE_VECTORS) fetch_vectors(fetched_input, TYPE, row_of_a(min(row, rows - 1)), unit);
  if (NORM_WEIGHT_TYPE != ABSENT)
    fetch_vectors(fetched_weights, NORM_WEIGHT_TYPE, p.norm_weight, unit);
}

Unit unpacked(uvec4 vectors[4], uint type) {
  Unit x = Unit(0);
  [[unroll]] for (uint q = 0; type != ABSENT && q < 4; ++q)
    x[q] = get_quad(type, vectors[type == FLOAT32 ? q : q / 2], q % 2);
  return x;
}

// With zeros past the end.
Unit fetched_unit(uint row, uint unit) {
  Unit x;
  uvec4 vectors[4] = fetched_input;
  [[unroll]] for (uint v = 0; v < UNIT_VECTORS; ++v) {
    uint vector = unit * UNIT_VECTORS + v;
    if (vector * VECTOR_ITEMS >= depth) vectors[v] = uvec4(0);
    if (WHOLE_VECTORS) continue;
    Items items = load_items(TYPE, row_of_a(row), vector, depth, false);
    FOR_QUADS(q) x[v * VECTOR_QUADS + q] = items[q];
  }
  return WHOLE_VECTORS ? unpacked(vectors, TYPE) : x;
}

Unit rounded(Unit x) {
  [[unroll]] for (uint i = 0; NORMALIZES && i < UNIT; ++i)
    x[i / 4][i % 4] = as_stored(TYPE, x[i / 4][i % 4]);
  return x;
}

void sum_squares(uint row) {
  [[unroll]] for (uint first = 0; first < NORM_LANES; first += THREADS) {
    uint lane = first + thread;
    float sum = 0;
    [[unroll]] for (uint i = 0; i < NORM_HELD; ++i) {
      Items x = load_items(TYPE, row_of_a(row), i * NORM_LANES + lane, depth, true);
      sum = add_squares(sum, x);
    }
    [[unroll]] for (uint step = 1; step < NORM_SHUFFLED; step *= 2)
      sum += subgroupShuffleXor(sum, step);
    if (lane < NORM_LANES && lane % NORM_SHUFFLED == 0)
      squares[row * NORM_PARTS + lane / NORM_SHUFFLED] = sum;
  }
}

void fetch_inputs() {
  if (PREFETCH) fetch_unit(thread / UNITS, thread % UNITS);
  if (!NORMALIZES) return;
  epsilon = p.extras.epsilon;
  weight_offset = p.extras.weight_offset;
}

// With PREFETCH it must be the one that was fetched last. A norm's result has yet to be rounded.
Unit input_unit(uint row, uint unit) {
  if (!PREFETCH) fetch_unit(row, unit);
  Unit x = fetched_unit(row, unit);
  if (SUMS_CHOICES) {
    uint choice = min(unit * UNIT / p.k, CHOICES - 1);
    x *= load_float(SHARE_TYPE, p.extras.shares, first_row * CHOICES + choice);
  }
  if (!NORMALIZES) return x;
  float sum = 0;
  [[unroll]] for (uint i = 0; i < NORM_PARTS; ++i)
    sum += squares[row * NORM_PARTS + i];
  Unit weights = unpacked(fetched_weights, NORM_WEIGHT_TYPE) + weight_offset;
  float scale = rms_scale(sum, depth, epsilon);
  [[unroll]] for (uint q = 0; q < 4; ++q)
    x[q] = rms_weighted(x[q], scale, weights[q]);
  return x;
}

// Runs `statement` for each of a thread's units `x` of the TILE_K items from `start` on. The first
// has been fetched.
#define FOR_OWN_UNITS(start, statement)                                                \
  [[dont_unroll]] for (uint index = thread; index < rows * UNITS; index += THREADS) {  \
    uint row = index / UNITS;                                                          \
    uint unit = index % UNITS;                                                         \
    Unit x = rounded(input_unit(row, start / UNIT + unit));                            \
    if (PREFETCH && TILE_M * UNITS > THREADS)                                          \
      fetch_unit((index + THREADS) / UNITS, start / UNIT + (index + THREADS) % UNITS); \
    if (start + unit * UNIT / RUN * RUN < depth) statement;                            \
  }
