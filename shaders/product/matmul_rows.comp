// The matrix product for a few rows of `a`, which run along k. See matmul.glsl.
//
// Reading `b` is all the cost, so it goes straight into registers. In each step a thread takes four
// of its columns and one vector's worth of k. The LANES threads of those columns add up at the end.
#include "matmul.glsl"

const uint LANES = TILE_K / VECTOR_ITEMS;
const uint QUADS = TILE_N / 4;
// Neighbouring threads read neighbouring memory.
const uint LANE_STEP = B_ALONG_K ? 1 : QUADS;
const uint QUAD_STEP = B_ALONG_K ? LANES : 1;
const uint B_LINES = B_ALONG_K ? 4 : VECTOR_ITEMS;
const uint B_ITEMS = B_ALONG_K ? VECTOR_ITEMS : 4;

shared vec4 partial[TILE_M * THREADS];

Tile tile;
vec4 sums[TILE_M];

uvec4 load(bool quick, Reader reader, uint k, uvec2 place, uint items) {
  if (!quick) return load_checked(reader, k, tile.depth, place, items);
  // A place beyond the sides reads the first instead, so that no load waits behind a branch.
  if (!is_beside(reader, place)) place *= reader.along_k ? uvec2(0, 1) : uvec2(1, 0);
  return load_unit(address_of(reader, k, place), items * ITEM_BYTES);
}

void multiply(bool quick, uint column, uint k) {
  uvec4 lines[B_LINES];
  [[unroll]] for (uint i = 0; i < B_LINES; ++i) {
    uvec2 place = B_ALONG_K ? uvec2(column + i, 0) : uvec2(i, column);
    lines[i] = load(quick, reader_of(tile, true), k, place, B_ITEMS);
  }
  [[unroll]] for (uint row = 0; row < TILE_M; ++row) {
    if (row > 0 && row >= tile.target.rows) continue;
    uvec4 a = load(quick, reader_of(tile, false), k, uvec2(row, 0), VECTOR_ITEMS);
    [[unroll]] for (uint quad = 0; quad < VECTOR_QUADS; ++quad) {
      mat4 block;
      [[unroll]] for (uint i = 0; i < 4; ++i)
        block[i] = B_ALONG_K ? get_quad(lines[i], quad) : get_quad(lines[4 * quad + i], 0);
      if (B_ALONG_K) block = transpose(block);
      [[unroll]] for (uint i = 0; i < 4; ++i)
        sums[row] = fma(vec4(get_quad(a, quad)[i]), block[i], sums[row]);
    }
  }
}

void main() {
  if (!find_tile(tile)) return;
  uint thread = gl_LocalInvocationIndex;
  uint lane = thread / LANE_STEP % LANES;
  uint column = thread / QUAD_STEP % QUADS * 4;
  [[unroll]] for (uint row = 0; row < TILE_M; ++row)
    sums[row] = vec4(0);

  uint k = lane * VECTOR_ITEMS;
  if (reader_of(tile, false).aligned && reader_of(tile, true).aligned) {
    for (; k + VECTOR_ITEMS <= tile.depth; k += TILE_K) multiply(true, column, k);
  }
  for (; k < tile.depth; k += TILE_K) multiply(false, column, k);

  uint rows = tile.target.rows;
  [[unroll]] for (uint row = 0; row < TILE_M; ++row) {
    if (row < rows) partial[row * THREADS + thread] = sums[row];
  }
  for (uint distance = LANES / 2; distance > 0; distance /= 2) {
    barrier();
    for (uint i = thread; lane < distance && i < rows * THREADS; i += THREADS)
      partial[i] += partial[i + distance * LANE_STEP];
  }
  barrier();
  for (uint row = lane; row < rows; row += LANES)
    store_checked(tile.target, row, column, partial[row * THREADS + thread - lane * LANE_STEP]);
}
