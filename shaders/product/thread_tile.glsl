// A tile whose sums lie in its threads' own registers. Each thread has ROW_QUADS x COLUMN_QUADS
// blocks of 4 x 4, spread evenly over the tile.
const uint A_QUADS = TILE_M / 4;
const uint B_QUADS = TILE_N / 4;
const uint DOWN = A_QUADS / ROW_QUADS;
const uint ACROSS = B_QUADS / COLUMN_QUADS;
const uint ROWS = 4 * ROW_QUADS;

Tile tile;
vec4 sums[ROWS * COLUMN_QUADS];

// A thread's first quad of rows and of columns. Four neighbours form a square, since NVIDIA reads
// shared memory twice as quickly when they want only two vectors between them.
uvec2 own_quads() {
  uint thread = gl_LocalInvocationIndex;
  uint square = thread / 4;
  return 2 * uvec2(square / (ACROSS / 2), square % (ACROSS / 2)) + uvec2(thread / 2, thread) % 2;
}

void clear_sums() {
  [[unroll]] for (uint i = 0; i < ROWS * COLUMN_QUADS; ++i)
    sums[i] = vec4(0);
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
