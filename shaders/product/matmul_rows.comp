// The matrix product for a few rows of `a`, which run along k. See matmul.glsl.
//
// Reading `b` is all the cost, so it goes straight into registers. In each step a thread takes four
// of its columns, and one vector's worth of k. The LANES threads of those columns add
// up at the end. Linear layers take linear_rows/ instead.
#include "matmul.glsl"

const uint LANES = TILE_K / VECTOR_ITEMS;
const uint QUADS = TILE_N / 4;
// Neighbouring threads read neighbouring memory.
const uint LANE_STEP = B_ALONG_K ? 1 : QUADS;
const uint QUAD_STEP = B_ALONG_K ? LANES : 1;
const uint B_LINES = B_ALONG_K ? 4 : VECTOR_ITEMS;
const uint B_ITEMS = B_ALONG_K ? VECTOR_ITEMS : 4;
const uint PARTS = LANES / SHUFFLED;

shared vec4 partial[TILE_M * QUADS * PARTS];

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
  mat4 blocks[VECTOR_QUADS];
  [[unroll]] for (uint quad = 0; quad < VECTOR_QUADS; ++quad) {
    [[unroll]] for (uint i = 0; i < 4; ++i)
      blocks[quad][i] = B_ALONG_K ? get_quad(lines[i], quad) : get_quad(lines[4 * quad + i], 0);
    if (B_ALONG_K) blocks[quad] = transpose(blocks[quad]);
  }
  [[unroll]] for (uint row = 0; row < TILE_M; ++row) {
    if (row > 0 && row >= tile.target.rows) continue;
    uvec4 a = load(quick, reader_of(tile, false), k, uvec2(row, 0), VECTOR_ITEMS);
    [[unroll]] for (uint i = 0; i < VECTOR_ITEMS; ++i)
      sums[row] = fma(vec4(get_quad(a, i / 4)[i % 4]), blocks[i / 4][i % 4], sums[row]);
  }
}

void multiply_adapter(uint column, uint lane) {
  Reader a = adapter_of(tile, false);
  Reader b = adapter_of(tile, true);
  for (uint k = lane; k < rank_of(tile); k += LANES) {
    vec4 weights;
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      uint side = min(column + i, b.sides - 1);
      weights[i] =
          load_float(TYPE, address_of(b, k, B_ALONG_K ? uvec2(side, 0) : uvec2(0, side)), 0);
    }
    [[unroll]] for (uint row = 0; row < TILE_M; ++row)
      sums[row] += load_float(TYPE, address_of(a, k, uvec2(min(row, a.sides - 1), 0)), 0) * weights;
  }
}

void main() {
  if (!find_tile(tile)) return;
  uint thread = THREAD_INDEX(SHUFFLED > 1);
  uint lane = thread / LANE_STEP % LANES;
  uint quad = thread / QUAD_STEP % QUADS;
  [[unroll]] for (uint row = 0; row < TILE_M; ++row)
    sums[row] = vec4(0);

  if (ADAPTED) multiply_adapter(4 * quad, lane);
  uint k = lane * VECTOR_ITEMS;
  if (reader_of(tile, false).aligned && reader_of(tile, true).aligned) {
    for (; k + VECTOR_ITEMS <= tile.depth; k += TILE_K) multiply(true, 4 * quad, k);
  }
  for (; k < tile.depth; k += TILE_K) multiply(false, 4 * quad, k);

  [[unroll]] for (uint row = 0; row < TILE_M; ++row) {
    if (row > 0 && row >= tile.target.rows) continue;
    [[unroll]] for (uint step = 1; step < SHUFFLED; step *= 2)
      sums[row] += subgroupShuffleXor(sums[row], step * LANE_STEP);
    if (lane % SHUFFLED == 0) partial[(row * QUADS + quad) * PARTS + lane / SHUFFLED] = sums[row];
  }
  barrier();
  for (uint row = lane; row < tile.target.rows; row += LANES) {
    vec4 sum = vec4(0);
    for (uint part = 0; part < PARTS; ++part) sum += partial[(row * QUADS + quad) * PARTS + part];
    store_checked(tile.target, row, 4 * quad, sum);
  }
}
