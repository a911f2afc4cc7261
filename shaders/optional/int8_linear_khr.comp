// int8_linear on KHR cooperative matrices. See int8_linear.glsl and khr_product.glsl.
#version 460
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "../common/base.glsl"
#include "../common/int8_linear.glsl"

layout(constant_id = 7) const uint TILE_K = 64;

#define Element int8_t
#define Sum int
const uint ELEMENT_BYTES = 1;
const bool A_ALONG_K = true;
const bool B_ALONG_K = true;
#include "../common/khr_product.glsl"

uvec2 corner;
vec4 column_terms[4];

// Threads read nearly in the order of the packed tiles. Eight neighbours take alternate rows, which
// are staged in different banks.
uvec2 place_of(bool of_b, uint index) {
  uint rows = of_b ? TILE_N : TILE_M;
  uint row = index / 2 % rows;
  return uvec2(row & ~7u | row << 1 & 6u | row >> 2 & 1u, index / (2 * rows) * 2 + index % 2);
}

uint offset_of(uvec2 place) {
  return place.x % PACK_ROWS * PACK_COLUMNS + place.y / 2 * PACK_BYTES + place.y % 2 * 16;
}

void fetch(bool of_b, uvec2 own, uvec2 step, uint k, inout uvec4 vector) {
  uint row = (of_b ? corner.y : corner.x) + own.x;
  Address first = codes_of_row(of_b ? p.w : p.x, row + step.x / PACK_ROWS * PACK_ROWS) +
                  offset_of(uvec2(0, own.y));
  if (WHOLE_TILES || row + step.x < (of_b ? p.n : p.m) && k + (own.y + step.y) * 16 < p.k) {
    vector = Vector(first + k * PACK_ROWS + offset_of(step)).value;
  }
}

uvec4 trimmed(bool of_b, uvec2 place, uint k, uvec4 vector) {
  return k + place.y * 16 < p.k ? vector : uvec4(0);
}

void finish(uint row, uint column, uvec4 bits) {
  if (!WHOLE_TILES && (p.result_stride % 4 != 0 || corner.y + column + 4 > p.n)) {
    [[dont_unroll]] for (uint i = 0; i < 4; ++i, bits = bits.yzwx)
      store_result(corner, row, column + i, int(bits.x));
  } else if (corner.x + row < p.m) {
    vec4 y;
    [[unroll]] for (uint i = 0; i < 4; ++i)
      y[i] = corrected(terms_of(row), column_terms[i], int(bits[i]));
    set_quad(bits, 0, y);
    store_unit(at(result_row(corner.x + row), corner.y + column, ITEM_BYTES), 4 * ITEM_BYTES, bits);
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
  fetch_first(0);
  load_terms(corner, 0);
  multiply(0, p.k);
  if (OWN_SUMS) gather_own_sums();
  barrier();
  [[unroll]] for (uint i = 0; i < 4; ++i)
    column_terms[i] = terms_of(TILE_M + own_column() + i);
  finish_tile();
}
