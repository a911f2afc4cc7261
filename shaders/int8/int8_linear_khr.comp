// int8_linear on KHR cooperative matrices. See linear.glsl and matrix_tile.glsl.
#include "linear.glsl"

#define Sum int
const uint ELEMENT_BYTES = 1;
const bool A_ALONG_K = true;
const bool B_ALONG_K = true;
#include "../product/matrix_tile.glsl"

uvec2 corner;
vec4 column_terms[4];

// NVIDIA's L1 bounds this kernel, and slows if eight neighbouring threads read two cache lines. So
// they read one: the two vectors of four rows of a packed tile. Staged four vectors apart, those
// fall into different banks. The order along k is free, as long as both operands have the same.
uint staged_place(uint vector) {
  return TILE_K < 128 ? vector : vector & ~7u | vector >> 1 & 3u | vector << 2 & 4u;
}

uint vector_at(uint place) {
  return TILE_K < 128 ? place : place & ~7u | place << 1 & 6u | place >> 2 & 1u;
}

// The line of an operand's `index`th vector in a step, and its place in that line. It only moves
// the index's bits about, so a place is the sum of a thread's own and a constant one.
uvec2 place_of(bool of_b, uint index) {
  uint rows = of_b ? TILE_N : TILE_M;
  return uvec2(index / 2 % rows, staged_place(index / (2 * rows) * 2 + index % 2));
}

uint offset_of(uvec2 place) {
  uint vector = vector_at(place.y);
  return place.x % PACK_ROWS * PACK_COLUMNS + vector / 2 * PACK_BYTES + vector % 2 * 16;
}

// Checks would not fit the registers. So a last step that is too long starts earlier instead, and
// rows past the padding repeat its last tile.
uint latest_start() {
  return column_packs() * PACK_COLUMNS - TILE_K;
}

#define FOR_OWN_VECTORS(statement)                                          \
  [[unroll]] for (uint f = 0; f < (of_b ? B_FETCHES : A_FETCHES); ++f) {    \
    uint i = of_b ? A_FETCHES + f : f;                                      \
    uvec2 own = place_of(of_b, gl_LocalInvocationIndex);                    \
    uvec2 step = place_of(of_b, f * THREADS);                               \
    uint vectors = of_b ? B_VECTORS : A_VECTORS;                            \
    if (vectors >= THREADS || gl_LocalInvocationIndex < vectors) statement; \
  }

uvec4 load(bool of_b, uvec2 own, uvec2 step, uint k) {
  uint row = (of_b ? corner.y : corner.x) + own.x + step.x / PACK_ROWS * PACK_ROWS;
  if (!WHOLE_TILES) {
    row = min(row, ((of_b ? p.n : p.m) - 1) / PACK_ROWS * PACK_ROWS + row % PACK_ROWS);
    k = min(k, latest_start());
  }
  Address first = codes_of_row(of_b ? p.w : p.x, row) + offset_of(uvec2(0, own.y));
  return Vector(first + k * PACK_ROWS + offset_of(step)).value;
}

void fetch(bool of_b, uint k, bool wanted) {
  FOR_OWN_VECTORS(fetched[i] = load(of_b, own, step, k));
}

void fetch_last(bool of_b, uint k) {
  fetch(of_b, k, true);
}

void trim(bool of_b, uint k) {
  if (of_b && !OWN_SUMS) return;
  FOR_OWN_VECTORS(if (latest_start() + vector_at(own.y + step.y) * 16 < k) fetched[i] = uvec4(0));
}

void stage(bool of_b, uint k) {
  FOR_OWN_VECTORS(stage_vector(of_b, own + step, fetched[i]));
}

uvec4 fetch_for_row(uint row) {
  return uvec4(0);
}

void finish(bool quick, uint row, uvec4 bits, uvec4 early) {
  if (corner.x + row >= p.m) return;
  vec4 y;
  [[unroll]] for (uint i = 0; i < 4; ++i)
    y[i] = corrected(terms_of(row), column_terms[i], int(bits[i]), p.k);
  uint column = corner.y + own_column();
  Address result = result_row(corner.x + row);
  if (quick || p.result_stride % 4 == 0 && column + 4 <= p.n) {
    set_quad(bits, 0, y);
    store_unit(at(result, column, ITEM_BYTES), 4 * ITEM_BYTES, bits);
    return;
  }
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    if (column + i < p.n) store_float(result, column + i, y[i]);
  }
}

// The grid is one square high.
void gather_own_sums() {
  uint thread = gl_LocalInvocationIndex;
  [[unroll]] for (uint i = 0; i < SPAN_M; ++i) {
    barrier();
    publish(row_sums[i], 0);
    barrier();
    if (thread < SHAPE_M) own_sums[i * SHAPE_M + thread] = int(published(thread, 0).x);
  }
  barrier();
  [[unroll]] for (uint j = 0; j < SPAN_N; ++j)
    publish(column_sums[j], j);
  barrier();
  if (thread < TILE_N) own_sums[TILE_M + thread] = int(published(0, thread / 4)[thread % 4]);
}

void main() {
  if (!find_tile(corner)) return;
  fetch_first(p.k);
  load_terms(corner);
  clear_sums();
  multiply(p.k);
  if (OWN_SUMS) gather_own_sums();
  barrier();
  [[unroll]] for (uint i = 0; i < 4; ++i)
    column_terms[i] = terms_of(TILE_M + own_column() + i);
  finish_tile(WHOLE_TILES || p.result_stride % 4 == 0 && corner.y + TILE_N <= p.n);
}
