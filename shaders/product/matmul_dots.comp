// The product with a GGUF weight on integer dot products. See matmul.glsl and thread_tile.glsl.
//
// `a` has been quantized in blocks of BLOCK columns, which in `b` too share a scale. It is int8
// codes [m, k], and then for [m, k / BLOCK] float32 scales, and int32 sums of the codes. A block's
// product is exact, and is scaled into a float32 sum. `b` runs along k, and RUN is 16.
#include "matmul.glsl"
#include "thread_tile.glsl"
#include "../int8/dot.glsl"

const uint VECTORS = TILE_K / 16;
const uint BLOCK_VECTORS = BLOCK / 16;
const uint A_FETCHES = TILE_M * VECTORS / THREADS;
const uint B_FETCHES = TILE_N * VECTORS / THREADS;
const bool HAS_OFFSETS = LEVELS == UNSIGNED;
// For each vector along k, a's sides and then b's. The padding spreads a side over the banks.
const uint LINE = TILE_M + TILE_N + 2;
// A sum that starts at these bits of a float stays one, which spares a slow conversion.
const int ZERO = 0x4B400000;

shared uvec4 codes[VECTORS * LINE];
// A scale, and for `a` the sum of the block's values, for `b` its offset.
shared vec2 terms[VECTORS / BLOCK_VECTORS * LINE];

uvec4 fetched_codes[A_FETCHES];
uvec2 fetched_terms[A_FETCHES];
Run runs[B_FETCHES];

// A side, and a vector along k.
uvec2 moved(uint fetch) {
  uint index = fetch * THREADS + gl_LocalInvocationIndex;
  return uvec2(index / VECTORS, index % VECTORS);
}

// Neighbouring threads have neighbouring quads of sides, and so read neighbouring vectors.
uint slot_of(bool of_b, uint quad, uint i) {
  return of_b ? TILE_M + i * B_QUADS + quad : i * A_QUADS + quad;
}

void fetch(uint k) {
  uint64_t count = wide_product(p.m, p.k);
  [[unroll]] for (uint f = 0; f < A_FETCHES; ++f) {
    uvec2 place = moved(f);
    uint64_t index = wide_product(tile.row + min(place.x, tile.target.rows - 1), p.k) +
                     min(tile.start.y + k + 16 * place.y, p.k - 16);
    fetched_codes[f] = Vector(p.a + index).value;
    Address scale = p.a + count + 4 * (index >> findMSB(BLOCK));
    fetched_terms[f] = uvec2(Word(scale).value,
                             HAS_OFFSETS ? Word(scale + 4 * (count >> findMSB(BLOCK))).value : 0);
  }
  [[unroll]] for (uint f = 0; f < B_FETCHES; ++f)
    runs[f] = fetch_weights(tile, k, moved(f) * uvec2(1, 16));
}

void stage_vector(bool of_b, uvec2 place, uvec4 vector, vec2 own_terms) {
  uint slot = slot_of(of_b, place.x / 4, place.x % 4);
  codes[place.y * LINE + slot] = vector;
  if (place.y % BLOCK_VECTORS == 0) terms[place.y / BLOCK_VECTORS * LINE + slot] = own_terms;
}

void stage() {
  [[unroll]] for (uint f = 0; f < A_FETCHES; ++f) {
    float scale = uintBitsToFloat(fetched_terms[f].x);
    stage_vector(false, moved(f), fetched_codes[f], scale * vec2(1, int(fetched_terms[f].y)));
  }
  [[unroll]] for (uint f = 0; f < B_FETCHES; ++f) {
    runs[f] = settled(runs[f], 1);
    uvec4 levels;
    [[unroll]] for (uint quad = 0; quad < 4; ++quad)
      levels[quad] = level_bytes(runs[f], quad);
    stage_vector(true, moved(f), levels, terms_of(runs[f], 0));
  }
}

void multiply_block(uint block) {
  const uint COLUMNS = 4 * COLUMN_QUADS;
  uvec2 own = own_quads();
  uvec4 b[COLUMNS * BLOCK_VECTORS];
  vec2 b_terms[COLUMNS];
  [[unroll]] for (uint j = 0; j < COLUMNS; ++j) {
    uint slot = slot_of(true, own.y + j / 4 * ACROSS, j % 4);
    b_terms[j] = terms[block * LINE + slot];
    [[unroll]] for (uint v = 0; v < BLOCK_VECTORS; ++v)
      b[j * BLOCK_VECTORS + v] = codes[(block * BLOCK_VECTORS + v) * LINE + slot];
  }
  [[unroll]] for (uint i = 0; i < ROWS; ++i) {
    uint slot = slot_of(false, own.x + i / 4 * DOWN, i % 4);
    vec2 a_terms = terms[block * LINE + slot];
    uvec4 a[BLOCK_VECTORS];
    [[unroll]] for (uint v = 0; v < BLOCK_VECTORS; ++v)
      a[v] = codes[(block * BLOCK_VECTORS + v) * LINE + slot];
    [[unroll]] for (uint j = 0; j < COLUMNS; ++j) {
      int dot = ZERO;
      [[unroll]] for (uint v = 0; v < BLOCK_VECTORS; ++v)
        dot = add_dot(dot, a[v], b[j * BLOCK_VECTORS + v]);
      precise float product = intBitsToFloat(dot) - intBitsToFloat(ZERO);
      float sum = fma(product, a_terms.x * b_terms[j].x, sums[i * COLUMN_QUADS + j / 4][j % 4]);
      sums[i * COLUMN_QUADS + j / 4][j % 4] = HAS_OFFSETS ? fma(a_terms.y, b_terms[j].y, sum) : sum;
    }
  }
}

void main() {
  if (!find_tile(tile)) return;
  clear_sums();
  fetch(0);
  for (uint k = 0; k < tile.depth; k += TILE_K) {
    stage();
    barrier();
    fetch(k + TILE_K);
    [[dont_unroll]] for (uint block = 0; block < min(TILE_K, tile.depth - k) / BLOCK; ++block)
      multiply_block(block);
    barrier();
  }
  store_sums();
}
