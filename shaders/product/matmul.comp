// The portable matrix product, for every floating type. See matmul.glsl.
//
// Each thread sums ROW_QUADS x COLUMN_QUADS blocks of 4 x 4, spread evenly over the tile. The next
// step's operands are fetched into registers while this step's are multiplied out of shared memory.
#include "matmul.glsl"

const uint K_QUADS = TILE_K / 4;
const uint A_QUADS = TILE_M / 4;
const uint B_QUADS = TILE_N / 4;
const uint DOWN = A_QUADS / ROW_QUADS;
const uint ACROSS = B_QUADS / COLUMN_QUADS;
const uint ROWS = 4 * ROW_QUADS;
// Operands move in 4 x 4 blocks, which a thread can transpose in its registers. RUN is 4.
const uint A_BLOCKS = A_QUADS * K_QUADS;
const uint BLOCKS = A_BLOCKS + B_QUADS * K_QUADS;
const uint FETCHES = (BLOCKS + THREADS - 1) / THREADS;
// A line of constant k holds a's quads and then b's. Padding after every fourth spreads the blocks
// of neighbouring threads over the banks.
const uint LINE = A_QUADS + B_QUADS;
const uint PADDING = K_QUADS < 8 ? 8 / K_QUADS : 1;

shared vec4 staged[TILE_K * LINE + K_QUADS * PADDING];

Tile tile;
Run fetched[4 * FETCHES];
vec4 sums[ROWS * COLUMN_QUADS];

uint line_start(uint k) {
  return k * LINE + k / 4 * PADDING;
}

struct Block {
  bool exists;
  bool in_b;
  bool along_k;
  uint side_quad;
  uint k_quad;
};

Block own_block(uint fetch) {
  uint index = fetch * THREADS + gl_LocalInvocationIndex;
  bool exists = (fetch + 1) * THREADS <= BLOCKS || index < BLOCKS;
  bool in_b =
      (fetch + 1) * THREADS > A_BLOCKS && (fetch * THREADS >= A_BLOCKS || index >= A_BLOCKS);
  if (in_b) index -= A_BLOCKS;
  if (in_b ? B_ALONG_K : A_ALONG_K)
    return Block(exists, in_b, true, index / K_QUADS, index % K_QUADS);
  return in_b ? Block(exists, true, false, index % B_QUADS, index / B_QUADS)
              : Block(exists, false, false, index % A_QUADS, index / A_QUADS);
}

void fetch_block(uint fetch, uint k) {
  Block block = own_block(fetch);
  if (!block.exists) return;
  Reader reader = reader_of(tile, block.in_b);
  uvec2 place = 4 * uvec2(block.side_quad, block.k_quad);
  if (!block.along_k) place = place.yx;
  [[dont_flatten]] if (PACKED && block.in_b) {
    [[unroll]] for (uint i = 0; i < 4; ++i)
      fetched[4 * fetch + i] = fetch_weights(tile, k, place + uvec2(i, 0));
  } else if (reader.aligned) {
    Address address = address_of(reader, k, place);
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      if (is_inside(reader, k, tile.depth, place + uvec2(i, 0)))
        fetched[4 * fetch + i].codes =
            load_unit(at(address, reader.stride, i * ITEM_BYTES), 4 * ITEM_BYTES);
    }
  } else {
    [[unroll]] for (uint i = 0; i < 4; ++i)
      fetched[4 * fetch + i].codes = load_checked(reader, k, tile.depth, place + uvec2(i, 0), 4);
  }
}

void stage_block(uint fetch, uint k) {
  Block block = own_block(fetch);
  if (!block.exists) return;
  mat4 lines;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    Run run = fetched[4 * fetch + i];
    lines[i] = PACKED && block.in_b ? decode(run, 0) : get_quad(run.codes, 0);
  }
  if (block.along_k) lines = transpose(lines);
  uint first = line_start(4 * block.k_quad) + (block.in_b ? A_QUADS : 0) + block.side_quad;
  [[unroll]] for (uint i = 0; i < 4; ++i)
    staged[first + i * LINE] = k + 4 * block.k_quad + i < tile.depth ? lines[i] : vec4(0);
}

// A thread's first quad of rows and of columns. Four neighbours form a square, since NVIDIA reads
// shared memory twice as quickly when they want only two vectors between them.
uvec2 own_quads() {
  uint thread = gl_LocalInvocationIndex;
  uint square = thread / 4;
  return 2 * uvec2(square / (ACROSS / 2), square % (ACROSS / 2)) + uvec2(thread / 2, thread) % 2;
}

void multiply_staged() {
  uvec2 own = own_quads() + uvec2(0, A_QUADS);
  [[unroll]] for (uint k = 0; k < TILE_K; ++k) {
    vec4 a[ROW_QUADS];
    vec4 b[COLUMN_QUADS];
    [[unroll]] for (uint i = 0; i < ROW_QUADS; ++i)
      a[i] = staged[own.x + line_start(k) + i * DOWN];
    [[unroll]] for (uint j = 0; j < COLUMN_QUADS; ++j)
      b[j] = staged[own.y + line_start(k) + j * ACROSS];
    [[unroll]] for (uint i = 0; i < ROWS * COLUMN_QUADS; ++i) {
      uint row = i / COLUMN_QUADS;
      sums[i] = fma(vec4(a[row / 4][row % 4]), b[i % COLUMN_QUADS], sums[i]);
    }
  }
}

uint own_row(uint i) {
  return 4 * (own_quads().x + i / 4 * DOWN) + i % 4;
}

uint own_column(uint j) {
  return 4 * (own_quads().y + j * ACROSS);
}

void store_sums() {
  [[dont_flatten]] if (is_plain(tile.target)) {
    [[unroll]] for (uint j = 0; j < COLUMN_QUADS; ++j) {
      vec4 bias = scaled_addend(tile.target, 0, own_column(j));
      [[unroll]] for (uint i = 0; i < ROWS; ++i)
        store_plain(tile.target, own_row(i), own_column(j), sums[i * COLUMN_QUADS + j], bias);
    }
    return;
  }
  // Unrolled, this would be most of the shader. Registers cannot be indexed, so they move up.
  [[dont_unroll]] for (uint i = 0; i < ROWS && own_row(i) < tile.target.rows; ++i) {
    [[unroll]] for (uint j = 0; j < COLUMN_QUADS; ++j)
      store_checked(tile.target, own_row(i), own_column(j), sums[j]);
    [[unroll]] for (uint j = 0; j < (ROWS - 1) * COLUMN_QUADS; ++j)
      sums[j] = sums[j + COLUMN_QUADS];
  }
}

void main() {
  if (!find_tile(tile)) return;
  [[unroll]] for (uint i = 0; i < ROWS * COLUMN_QUADS; ++i)
    sums[i] = vec4(0);
  [[unroll]] for (uint f = 0; f < FETCHES; ++f)
    fetch_block(f, 0);
  for (uint k = 0; k < tile.depth; k += TILE_K) {
    [[unroll]] for (uint f = 0; f < FETCHES; ++f)
      stage_block(f, k);
    barrier();
    [[unroll]] for (uint f = 0; f < FETCHES; ++f)
      fetch_block(f, k + TILE_K);
    multiply_staged();
    barrier();
  }
  store_sums();
}
