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

// Threads read in the order of the packed tiles.
uvec2 place_of(bool of_b, uint index) {
  uint rows = of_b ? TILE_N : TILE_M;
  return uvec2(index / 2 % rows, index / (2 * rows) * 2 + index % 2);
}

void fetch(bool of_b, uint index, uint k, inout uvec4 vector) {
  uvec2 place = place_of(of_b, index);
  Address first = of_b ? codes_of_row(p.w, min(corner.y + place.x, p.n - 1))
                       : codes_of_row(p.x, min(corner.x + place.x, p.m - 1));
  first += place.y / 2 * PACK_BYTES + place.y % 2 * 16;
  if (k + place.y * 16 < p.k) vector = Vector(first + k * PACK_ROWS).value;
}

uvec4 trimmed(bool of_b, uint index, uint k, uvec4 vector) {
  return k + place_of(of_b, index).y * 16 < p.k ? vector : uvec4(0);
}

void finish(uint row, uint column, uvec4 bits) {
  if (p.result_stride % 4 != 0 || corner.y + column + 4 > p.n) {
    [[dont_unroll]] for (uint i = 0; i < 4; ++i, bits = bits.yzwx)
      store_result(corner, row, column + i, int(bits.x));
  } else if (corner.x + row < p.m) {
    vec4 y;
    [[unroll]] for (uint i = 0; i < 4; ++i)
      y[i] = corrected(row, column + i, float(int(bits[i])));
    set_quad(bits, 0, y);
    store_unit(at(result_row(corner.x + row), corner.y + column, ITEM_BYTES), 4 * ITEM_BYTES, bits);
  }
}

// The grid is one square high.
void gather_own_sums() {
  uint thread = gl_LocalInvocationIndex;
  [[unroll]] for (uint i = 0; i < SPAN_M; ++i) {
    publish(row_sums[i]);
    if (thread < SHAPE_M)
      own_sums[i * SHAPE_M + thread] = int(published(0, thread * SHAPE_N / 4).x);
  }
  [[unroll]] for (uint j = 0; j < SPAN_N; ++j) {
    publish(column_sums[j]);
    uint square = thread / SHAPE_N;
    uint column = thread % SHAPE_N;
    if (square < GRID_N)
      own_sums[TILE_M + corner_of_square(square).y + j * SHAPE_N + column] =
          int(published(square, column / 4)[column % 4]);
  }
}

void main() {
  if (!find_tile(corner)) return;
  load_terms(corner, 0);
  multiply(0, p.k);
  if (OWN_SUMS) gather_own_sums();
  finish_tile();
}
