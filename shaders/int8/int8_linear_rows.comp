// int8_linear for a few packed rows, whose time is that of reading the weight. See linear.glsl.
//
// Threads read TILE_N rows of ABREAST tiles in the order that they lie, HELD vectors at a time.
#include "linear.glsl"
#include "dot.glsl"

const uint ABREAST = THREADS / (2 * TILE_N);

shared int products[TILE_M * TILE_N];
uvec4 held[HELD];

void fetch(Address w, uint first_pack) {
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint pack = first_pack + i * ABREAST;
    held[i] = uvec4(0);
    if (pack < column_packs()) held[i] = Vector(w + pack * PACK_BYTES).value;
  }
}

void add_own_sum(uint row, int sum) {
  sum = subgroupAdd(sum);
  if (subgroupElect()) atomicAdd(own_sums[row], sum);
}

uvec4 x_codes(uvec2 corner, uint row, uint pack, uint side) {
  return Vector(codes_of_row(p.x, corner.x) + (pack * PACK_BYTES + row * PACK_COLUMNS + side * 16))
      .value;
}

void sum_x(uvec2 corner) {
  for (uint row = 0; row < TILE_M; ++row) {
    int sum = 0;
    for (uint index = gl_LocalInvocationIndex; index < 2 * column_packs(); index += THREADS) {
      sum = add_dot(sum, x_codes(corner, row, index / 2, index % 2), ONES);
    }
    add_own_sum(row, sum);
  }
}

void main() {
  uvec2 corner;
  if (!find_tile(corner)) return;
  uint thread = gl_LocalInvocationIndex;
  uint side = thread % 2;
  uint column = thread / 2 % TILE_N;
  uint way = thread / (2 * TILE_N);
  Address w = codes_of_row(p.w, corner.y + column) + side * 16;
  fetch(w, way);
  // Nothing waits for this load until the end.
  uint term_index = min(thread, TILE_M + TILE_N - 1);
  vec4 term = load_term(corner, term_index);

  for (uint i = thread; i < TILE_M * TILE_N; i += THREADS) products[i] = 0;
  if (thread < TILE_M + TILE_N) own_sums[thread] = 0;
  barrier();
  sum_x(corner);

  int w_sum = 0;
  int sums[TILE_M];
  [[unroll]] for (uint row = 0; row < TILE_M; ++row)
    sums[row] = 0;
  for (uint first = way; first < column_packs(); first += HELD * ABREAST) {
    [[unroll]] for (uint i = 0; i < HELD; ++i) {
      uint pack = min(first + i * ABREAST, column_packs() - 1);
      w_sum = add_dot(w_sum, held[i], ONES);
      [[unroll]] for (uint row = 0; row < TILE_M; ++row)
        sums[row] = add_dot(sums[row], x_codes(corner, row, pack, side), held[i]);
    }
    fetch(w, first + HELD * ABREAST);
  }

  if (thread == term_index) terms[term_index] = term;
  atomicAdd(own_sums[TILE_M + column], w_sum);
  [[unroll]] for (uint row = 0; row < TILE_M; ++row)
    atomicAdd(products[row * TILE_N + column], sums[row]);
  barrier();
  for (uint i = thread; i < TILE_M * TILE_N; i += THREADS)
    store_result(corner, i / TILE_N, i % TILE_N, products[i]);
}
