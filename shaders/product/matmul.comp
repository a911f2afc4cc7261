// The portable matrix product, for every floating type. See matmul.glsl and thread_tile.glsl.
//
// The next step's operands are fetched into registers while this step's are multiplied out of
// shared memory. They lie there as float32, or with NARROW in their own 16 bits.
#include "matmul.glsl"
#include "thread_tile.glsl"

const uint K_QUADS = TILE_K / 4;
// Operands move in 4 x 4 blocks, which a thread can transpose in its registers. RUN is 4.
const uint A_BLOCKS = A_QUADS * K_QUADS;
const uint BLOCKS = A_BLOCKS + B_QUADS * K_QUADS;
const uint FETCHES = (BLOCKS + THREADS - 1) / THREADS;
// A line of constant k holds a's quads and then b's. Padding after every fourth spreads the blocks
// of neighbouring threads over the banks.
const uint LINE = A_QUADS + B_QUADS;
const uint PADDING = K_QUADS < 8 ? 8 / K_QUADS : 1;

const uint STAGED = TILE_K * LINE + K_QUADS * PADDING;

shared vec4 staged[NARROW ? 1 : STAGED];
shared uvec2 narrow[NARROW ? STAGED : 1];

Run fetched[4 * FETCHES];

void stage_quad(uint place, vec4 quad) {
  uvec4 bits = floatBitsToUint(quad);
  if (!NARROW) {
    staged[place] = quad;
  } else if (TYPE == BFLOAT16) {
    narrow[place] = bits.xz >> 16 | bits.yw;
  } else {
    narrow[place] = uvec2(pack_pair(quad.xy), pack_pair(quad.zw));
  }
}

vec4 staged_quad(uint place) {
  return NARROW ? get_quad(narrow[place].xyxy, 0) : staged[place];
}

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

void fetch_block(uint fetch, uint k, bool of_adapter) {
  Block block = own_block(fetch);
  if (!block.exists) return;
  Reader reader = of_adapter ? adapter_of(tile, block.in_b) : reader_of(tile, block.in_b);
  uint depth = of_adapter ? rank_of(tile) : tile.depth;
  uvec2 place = 4 * uvec2(block.side_quad, block.k_quad);
  if (!block.along_k) place = place.yx;
  [[dont_flatten]] if (PACKED && block.in_b && !of_adapter) {
    [[unroll]] for (uint i = 0; i < 4; ++i)
      fetched[4 * fetch + i] = fetch_weights(tile, k, place + uvec2(i, 0));
  } else if (WINDOWED && !block.in_b) {
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      Address address = located_address(tile, place + uvec2(i, 0));
      fetched[4 * fetch + i].codes = load_unit(address, 4 * ITEM_BYTES);
    }
  } else if (reader.aligned) {
    Address address = address_of(reader, k, place);
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      if (is_inside(reader, k, depth, place + uvec2(i, 0)))
        fetched[4 * fetch + i].codes =
            load_unit(at(address, reader.stride, i * ITEM_BYTES), 4 * ITEM_BYTES);
    }
  } else {
    [[unroll]] for (uint i = 0; i < 4; ++i)
      fetched[4 * fetch + i].codes = load_checked(reader, k, depth, place + uvec2(i, 0), 4);
  }
}

void stage_block(uint fetch, uint k, bool of_adapter) {
  Block block = own_block(fetch);
  if (!block.exists) return;
  mat4 lines;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    Run run = fetched[4 * fetch + i];
    lines[i] = PACKED && block.in_b && !of_adapter ? decode(settled(run, run.one), 0)
                                                   : get_quad(run.codes, 0);
  }
  if (block.along_k) lines = transpose(lines);
  uint first = line_start(4 * block.k_quad) + (block.in_b ? A_QUADS : 0) + block.side_quad;
  uint depth = of_adapter ? rank_of(tile) : tile.depth;
  [[unroll]] for (uint i = 0; i < 4; ++i)
    stage_quad(first + i * LINE, k + 4 * block.k_quad + i < depth ? lines[i] : vec4(0));
}

void multiply_line(uint k) {
  uvec2 own = own_quads() + uvec2(0, A_QUADS);
  vec4 a[ROW_QUADS];
  vec4 b[COLUMN_QUADS];
  [[unroll]] for (uint i = 0; i < ROW_QUADS; ++i)
    a[i] = staged_quad(own.x + line_start(k) + i * DOWN);
  [[unroll]] for (uint j = 0; j < COLUMN_QUADS; ++j)
    b[j] = staged_quad(own.y + line_start(k) + j * ACROSS);
  [[unroll]] for (uint i = 0; i < ROWS * COLUMN_QUADS; ++i) {
    uint row = i / COLUMN_QUADS;
    sums[i] = fma(vec4(a[row / 4][row % 4]), b[i % COLUMN_QUADS], sums[i]);
  }
}

void multiply_adapter() {
  for (uint k = 0; k < rank_of(tile); k += TILE_K) {
    [[unroll]] for (uint f = 0; f < FETCHES; ++f) {
      fetch_block(f, k, true);
      stage_block(f, k, true);
    }
    barrier();
    [[dont_unroll]] for (uint line = 0; line < min(TILE_K, rank_of(tile) - k); ++line)
      multiply_line(line);
    barrier();
  }
}

void main() {
  if (!find_tile(tile)) return;
  clear_sums();
  if (ADAPTED) multiply_adapter();
  if (WINDOWED) locate_first_step(tile, 0);
  [[unroll]] for (uint f = 0; f < FETCHES; ++f)
    fetch_block(f, 0, false);
  if (WINDOWED) barrier();
  for (uint k = 0; k < tile.depth; k += TILE_K) {
    [[unroll]] for (uint f = 0; f < FETCHES; ++f)
      stage_block(f, k, false);
    if (WINDOWED) locate_step(tile, k + TILE_K);
    barrier();
    [[unroll]] for (uint f = 0; f < FETCHES; ++f)
      fetch_block(f, k + TILE_K, false);
    [[unroll]] for (uint line = 0; line < TILE_K; ++line)
      multiply_line(line);
    barrier();
  }
  store_sums();
}
