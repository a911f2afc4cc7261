// The matrix product of a 16-bit `Element`. See matmul.glsl and khr_product.glsl. Operands are
// staged in the order that they have in global memory.
#include "base.glsl"
#include "matmul.glsl"

#define Sum float
const uint ELEMENT_BYTES = 2;
const bool OWN_SUMS = false;
#include "khr_product.glsl"

Tile tile;

uvec2 place_of(bool of_b, uint index) {
  uint line_vectors = (of_b ? B_LINE : A_LINE) - 1;
  return uvec2(index / line_vectors, index % line_vectors);
}

void fetch(bool of_b, uint index, uint k, inout uvec4 vector) {
  bool along_k = of_b ? B_ALONG_K : A_ALONG_K;
  uint stride = of_b ? p.b_stride : p.a_stride;
  uvec2 place = place_of(of_b, index) * uvec2(1, ITEMS);
  uint side = (of_b ? tile.n : tile.m) + (along_k ? place.x : place.y);
  uint ahead = along_k ? place.y : place.x;
  Address first =
      element(of_b ? p.b : p.a, along_k ? side : ahead, stride, along_k ? ahead : side, 2);
  if (side < (of_b ? p.n : p.m) && k + ahead < tile.k_end) {
    vector = Vector(at(first, k, along_k ? 2 : 2 * stride)).value;
  }
}

uvec4 trimmed(bool of_b, uint index, uint k, uvec4 vector) {
  uvec2 place = place_of(of_b, index);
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
  multiply(tile.k_begin, tile.k_end);
  finish_tile();
}
