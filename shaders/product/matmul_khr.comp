// The matrix product of a 16-bit `Element`. See matmul.glsl and khr_tile.glsl.
//
// Operands are staged in the order that they have in global memory. The next step's are fetched
// into registers while this step's are multiplied, unless they need shifting: the products would
// wait for that, so those are read when their step comes. The last step along k goes first, which
// keeps its trimming out of the loop, where NVIDIA has no registers to spare.
#include "matmul.glsl"

#define Sum float
const uint ELEMENT_BYTES = 2;
const bool OWN_SUMS = false;
#include "khr_tile.glsl"

Tile tile;

// Runs `statement` for each of a thread's vectors of an operand, which is `fetched[i]`. It lies
// `down` lines below the first, which is at `own`.
#define FOR_OWN_VECTORS(of_b, statement)                                               \
  [[unroll]] for (uint f = 0; f < (of_b ? B_FETCHES : A_FETCHES); ++f) {               \
    uint i = of_b ? A_FETCHES + f : f;                                                 \
    uint vectors = of_b ? B_VECTORS : A_VECTORS;                                       \
    uint line = (of_b ? B_LINE : A_LINE) - 1;                                          \
    uvec2 own = uvec2(gl_LocalInvocationIndex / line, gl_LocalInvocationIndex % line); \
    uint down = f * THREADS / line;                                                    \
    uvec2 place = uvec2(own.x + down, own.y * ITEMS);                                  \
    if (vectors >= THREADS || gl_LocalInvocationIndex < vectors) statement;            \
  }

// Of a whole step. A branch would keep these loads from mingling with the products. So a vector
// beyond the tile's sides is read from within them, and its sums are not stored, and a step that
// is not `wanted` reads the tile's first vector.
void fetch(bool of_b, uint k, bool wanted) {
  Reader reader = reader_of(tile, of_b);
  if (WHOLE_TILES) {
    FOR_OWN_VECTORS(of_b, fetched[i] = Vector(at(address_of(reader, k, own * uvec2(1, ITEMS)),
                                                 reader.stride, 2 * down))
                                           .value);
    return;
  }
  [[dont_flatten]] if (!reader.aligned)
    return;
  uint item = gl_LocalInvocationIndex % ((of_b ? B_LINE : A_LINE) - 1) * ITEMS;
  if (!reader.along_k) item = min(item, (reader.sides - 1) / ITEMS * ITEMS);
  Address first = wanted ? address_of(reader, k, uvec2(0, item)) : reader.corner;
  uint line_bytes = wanted ? 2 * reader.stride : 0;
  FOR_OWN_VECTORS(
      of_b, fetched[i] = Vector(at(first, reader.along_k ? min(place.x, reader.sides - 1) : place.x,
                                   line_bytes))
                             .value);
}

// Of the step that may pass the end of k.
void fetch_last(bool of_b, uint k) {
  Reader reader = reader_of(tile, of_b);
  [[dont_flatten]] if (!reader.aligned)
    return;
  FOR_OWN_VECTORS(
      of_b, if (is_inside(reader, k, tile.depth, place)) {
        Address first = address_of(reader, k, own * uvec2(1, ITEMS));
        fetched[i] = Vector(at(first, reader.stride, 2 * down)).value;
      });
}

void trim(bool of_b, uint k) {
  Reader reader = reader_of(tile, of_b);
  FOR_OWN_VECTORS(of_b, fetched[i] = first_halves(
                            fetched[i], count_inside(reader, k, tile.depth, place, ITEMS)));
}

void stage(bool of_b, uint k) {
  Reader reader = reader_of(tile, of_b);
  [[dont_flatten]] if (!reader.aligned) {
    FOR_OWN_VECTORS(of_b, fetched[i] = load_checked(reader, k, tile.depth, place, ITEMS));
  }
  FOR_OWN_VECTORS(of_b, stage_vector(of_b, own + uvec2(down, 0), fetched[i]));
}

void store_published(uint i, bool plain, vec4 bias) {
  const uint QUADS = TILE_N / 4;
#define ROW_AND_SUMS(line)                                                \
  (line / SHAPE_M * SPAN_M + i) * SHAPE_M + line % SHAPE_M, own_column(), \
      uintBitsToFloat(published(line, own_column() / 4))
  uint own = gl_LocalInvocationIndex / QUADS;
  [[dont_flatten]] if (plain) {
    [[unroll]] for (uint first = 0; first < SUM_ROWS; first += THREADS / QUADS) {
      uint line = first + own;
      if (THREADS / QUADS <= SUM_ROWS || line < SUM_ROWS)
        store_plain(tile.target, ROW_AND_SUMS(line), bias);
    }
  } else {
    [[dont_unroll]] for (uint line = own; line < SUM_ROWS; line += THREADS / QUADS)
      store_checked(tile.target, ROW_AND_SUMS(line));
  }
}

// NVIDIA's compiler does not unroll this loop. If its counter chose the sums, they would live in
// memory, and the product would take ten times as long. So they move up instead.
void store_sums() {
  bool plain = PLAIN || is_plain(tile.target);
  vec4 bias = scaled_addend(tile.target, 0, own_column());
  [[dont_unroll]] for (uint i = 0; i < SPAN_M; ++i) {
    barrier();
    [[unroll]] for (uint j = 0; j < SPAN_N; ++j)
      publish(sums[j], j);
    [[unroll]] for (uint j = SPAN_N; j < SPAN_M * SPAN_N; ++j)
      sums[j - SPAN_N] = sums[j];
    barrier();
    store_published(i, plain, bias);
  }
}

void multiply_whole_steps() {
  fetch(false, 0, true);
  fetch(true, 0, true);
  clear_sums();
  for (uint k = 0; k < tile.depth; k += TILE_K) {
    barrier();
    stage(false, k);
    stage(true, k);
    barrier();
    fetch(false, min(k + TILE_K, tile.depth - TILE_K), true);
    fetch(true, min(k + TILE_K, tile.depth - TILE_K), true);
    multiply_staged();
  }
}

void multiply_any_steps() {
  uint last = (max(tile.depth, 1) - 1) / TILE_K * TILE_K;
  fetch_last(false, last);
  fetch_last(true, last);
  [[dont_flatten]] if (last + TILE_K > tile.depth) {
    trim(false, last);
    trim(true, last);
  }
  clear_sums();
  for (uint next = 0; next <= last; next += TILE_K) {
    barrier();
    stage(false, next == 0 ? last : next - TILE_K);
    stage(true, next == 0 ? last : next - TILE_K);
    barrier();
    fetch(false, next, next < last);
    fetch(true, next, next < last);
    multiply_staged();
  }
}

void main() {
  if (!find_tile(tile)) return;
  if (WHOLE_TILES) {
    multiply_whole_steps();
  } else {
    multiply_any_steps();
  }
  store_sums();
}
