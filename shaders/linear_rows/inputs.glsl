// Reads `a` a unit at a time. Every workgroup repeats the norm before it, which costs less than a
// dispatch to wait for.
#include "tile.glsl"

#define Unit mat4
const uint UNIT_VECTORS = UNIT / VECTOR_ITEMS;
const bool NORMALIZES = NORM_LANES > 0;
const uint NORM_PARTS = NORM_LANES / NORM_SHUFFLED;

shared float squares[TILE_M * NORM_PARTS + 1];

Unit norm_weights;
float epsilon;

Address row_of_a(uint row) {
  row += first_row;
  return p.a + uint64_t(CHOICES > 1 && !SUMS_CHOICES ? row / max(CHOICES, 1) : row) * p.a_row *
                   ITEM_BYTES;
}

// With zeros past the end.
Unit load_whole_unit(uint type, Address row, uint unit) {
  Unit x;
  [[unroll]] for (uint v = 0; v < UNIT_VECTORS; ++v) {
    Items items = load_items(type, row, unit * UNIT_VECTORS + v, depth, WHOLE_VECTORS);
    FOR_QUADS(q) x[v * VECTOR_QUADS + q] = items[q];
  }
  return x;
}

Unit as_stored(Unit x) {
  [[unroll]] for (uint i = 0; i < UNIT; ++i)
    x[i / 4][i % 4] = as_stored(TYPE, x[i / 4][i % 4]);
  return x;
}

void load_norm_weights(uint unit) {
  norm_weights =
      NORM_WEIGHT_TYPE == ABSENT ? Unit(0) : load_whole_unit(NORM_WEIGHT_TYPE, p.norm_weight, unit);
  norm_weights += p.extras.weight_offset;
}

void sum_squares(uint row) {
  [[unroll]] for (uint first = 0; first < NORM_LANES; first += THREADS) {
    uint lane = first + thread;
    float sum = 0;
    [[unroll]] for (uint i = 0; i < NORM_HELD; ++i) {
      Items x = load_items(TYPE, row_of_a(row), i * NORM_LANES + lane, depth, true);
      sum += dot_of(x, x);
    }
    [[unroll]] for (uint step = 1; step < NORM_SHUFFLED; step *= 2)
      sum += subgroupShuffleXor(sum, step);
    if (lane < NORM_LANES && lane % NORM_SHUFFLED == 0)
      squares[row * NORM_PARTS + lane / NORM_SHUFFLED] = sum;
  }
}

// A barrier must follow. `unit` is the first that this thread will ask for.
void start_norm(uint unit) {
  epsilon = p.extras.epsilon;
  load_norm_weights(unit);
  for (uint row = 0; row < rows; ++row) sum_squares(row);
}

Unit input_unit(uint row, uint unit, bool is_first) {
  Unit x = load_whole_unit(TYPE, row_of_a(row), unit);
  if (SUMS_CHOICES) {
    uint choice = min(unit * UNIT / p.k, CHOICES - 1);
    x *= load_float(SHARE_TYPE, p.extras.shares, first_row * CHOICES + choice);
  }
  if (!NORMALIZES) return x;
  if (!is_first) load_norm_weights(unit);
  float sum = 0;
  [[unroll]] for (uint i = 0; i < NORM_PARTS; ++i)
    sum += squares[row * NORM_PARTS + i];
  return as_stored(matrixCompMult(x * inversesqrt(sum / float(depth) + epsilon), norm_weights));
}

// Runs `statement` for each of a thread's units `x` of the TILE_K items from `start` on.
#define FOR_OWN_UNITS(start, statement)                                               \
  [[dont_unroll]] for (uint index = thread; index < rows * UNITS; index += THREADS) { \
    uint row = index / UNITS;                                                         \
    uint unit = index % UNITS;                                                        \
    if (start + unit * UNIT / RUN * RUN >= depth) continue;                           \
    Unit x = input_unit(row, start / UNIT + unit, start == 0 && index == thread);     \
    statement;                                                                        \
  }
