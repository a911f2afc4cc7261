// The matrix product of a 16-bit `Element`. See matmul.glsl and khr_product.glsl. Operands are
// staged in the order that they have in global memory.
#include "matmul.glsl"

#define Sum float
const uint ELEMENT_BYTES = 2;
const bool OWN_SUMS = false;
#include "../common/khr_product.glsl"

Tile tile;

uvec2 place_of(bool of_b, uint index) {
  uint line_vectors = (of_b ? B_LINE : A_LINE) - 1;
  return uvec2(index / line_vectors, index % line_vectors);
}

void fetch(bool of_b, uvec2 own, uvec2 step, uint k, inout uvec4 vector) {
  bool along_k = of_b ? B_ALONG_K : A_ALONG_K;
  uint stride = of_b ? p.b_stride : p.a_stride;
  uvec2 corner = uvec2(of_b ? tile.n : tile.m, k);
  uvec2 end = uvec2(of_b ? p.n : p.m, tile.k_end);
  uvec2 first = own * uvec2(1, ITEMS) + (along_k ? corner : corner.yx);
  step.y *= ITEMS;
  Address address = element(of_b ? p.b : p.a, first.x, stride, first.y, 2);
  if (WHOLE_TILES || all(lessThan(first + step, along_k ? end : end.yx))) {
    vector = Vector(at(address, stride, 2 * step.x) + 2 * step.y).value;
  }
}

uvec4 trimmed(bool of_b, uvec2 place, uint k, uvec4 vector) {
  if (!(of_b ? B_ALONG_K : A_ALONG_K)) return k + place.x < tile.k_end ? vector : uvec4(0);
  uvec4 low_halves = k + place.y * ITEMS + uvec4(0, 2, 4, 6);
  return vector & (uvec4(lessThan(low_halves, uvec4(tile.k_end))) * 0xFFFFu |
                   uvec4(lessThan(low_halves + 1, uvec4(tile.k_end))) * 0xFFFF0000u);
}

void finish(uint row, uint column, uvec4 bits) {
  store_result(tile, tile.m + row, tile.n + column, uintBitsToFloat(bits));
}

void main() {
  tile = own_tile();
  if (tile.surplus) return;
  fetch_first(tile.k_begin);
  multiply(tile.k_begin, tile.k_end);
  finish_tile();
}
