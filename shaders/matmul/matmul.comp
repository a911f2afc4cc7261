// The portable matrix product, for every floating type. See matmul.glsl.
//
// Tiles are square, and each thread sums 8 rows of COLUMN_QUADS quads. The next step's
// operands are fetched into registers while this step's are multiplied out of shared memory.
#include "matmul.glsl"

const uint SIDE_QUADS = TILE_M / 4;
const uint HALF_SIDE = SIDE_QUADS / 2;
const uint LINE = SIDE_QUADS + 1;  // the padding spreads a column over the banks
// Operands move in 4 x 4 blocks, which a thread can transpose in its registers.
const uint BLOCKS = SIDE_QUADS * (TILE_K / 4);
const uint FETCHES = 2 * BLOCKS / THREADS;

// A's lines of constant k, then B's.
shared vec4 staged[2 * TILE_K * LINE];

struct Block {
  bool in_b;
  bool along_k;
  uint side_quad;
  uint k_quad;
};

Block own_block(uint fetch) {
  uint index = fetch * THREADS + gl_LocalInvocationIndex;
  bool in_b = index >= BLOCKS;
  bool along_k = in_b ? B_ALONG_K : A_ALONG_K;
  index %= BLOCKS;
  return along_k ? Block(in_b, true, index / (TILE_K / 4), index % (TILE_K / 4))
                 : Block(in_b, false, index % SIDE_QUADS, index / SIDE_QUADS);
}

// Columns of the result are lines of the operand. Whatever lies past k is 0.
mat4 fetch_block(Tile tile, Block block, uint step_k) {
  uint side = (block.in_b ? tile.n : tile.m) + 4 * block.side_quad;
  uint side_end = block.in_b ? p.n : p.m;
  uint k = step_k + 4 * block.k_quad;
  uint stride = block.in_b ? p.b_stride : p.a_stride;
  Address address = element(block.in_b ? p.b : p.a, block.along_k ? side : k, stride,
                            block.along_k ? k : side, ITEM_BYTES);
  mat4 lines = mat4(0);
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    bool inside = block.along_k ? side + i < side_end && k < tile.k_end
                                : side < side_end && k + i < tile.k_end;
    if (inside)
      lines[i] = get_quad(load_unit(at(address, i * stride, ITEM_BYTES), 4 * ITEM_BYTES), 0);
  }
  return lines;
}

void stage_block(Tile tile, Block block, uint step_k, mat4 lines) {
  if (block.along_k) lines = transpose(lines);
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    uint k = 4 * block.k_quad + i;
    staged[((block.in_b ? TILE_K : 0) + k) * LINE + block.side_quad] =
        step_k + k < tile.k_end ? lines[i] : vec4(0);
  }
}

void main() {
  Tile tile = own_tile();
  if (tile.surplus) return;
  // A thread's rows are two quads half a tile apart, and its columns are spread evenly too.
  const uint ACROSS = SIDE_QUADS / COLUMN_QUADS;
  uint row_quad = gl_LocalInvocationIndex / ACROSS;
  uint column_quad = gl_LocalInvocationIndex % ACROSS;
  vec4 sums[8 * COLUMN_QUADS];
  [[unroll]] for (uint i = 0; i < 8 * COLUMN_QUADS; ++i)
    sums[i] = vec4(0);

  mat4 fetched[FETCHES];
  [[unroll]] for (uint f = 0; f < FETCHES; ++f)
    fetched[f] = fetch_block(tile, own_block(f), tile.k_begin);
  for (uint step_k = tile.k_begin; step_k < tile.k_end; step_k += TILE_K) {
    [[unroll]] for (uint f = 0; f < FETCHES; ++f)
      stage_block(tile, own_block(f), step_k, fetched[f]);
    barrier();
    [[unroll]] for (uint f = 0; f < FETCHES; ++f)
      fetched[f] = fetch_block(tile, own_block(f), step_k + TILE_K);
    [[unroll]] for (uint k = 0; k < TILE_K; ++k) {
      uint a_line = k * LINE + row_quad;
      uint b_line = (TILE_K + k) * LINE + column_quad;
      vec4 a[2] = {staged[a_line], staged[a_line + HALF_SIDE]};
      vec4 b[COLUMN_QUADS];
      [[unroll]] for (uint j = 0; j < COLUMN_QUADS; ++j)
        b[j] = staged[b_line + j * ACROSS];
      [[unroll]] for (uint i = 0; i < 8 * COLUMN_QUADS; ++i) {
        uint row = i / COLUMN_QUADS;
        sums[i] = fma(vec4(a[row / 4][row % 4]), b[i % COLUMN_QUADS], sums[i]);
      }
    }
    barrier();
  }

  [[unroll]] for (uint i = 0; i < 8 * COLUMN_QUADS; ++i) {
    uint row = i / COLUMN_QUADS;
    store_result(tile, tile.m + 4 * (row_quad + row / 4 * HALF_SIDE) + row % 4,
                 tile.n + 4 * (column_quad + i % COLUMN_QUADS * ACROSS), sums[i]);
  }
}
