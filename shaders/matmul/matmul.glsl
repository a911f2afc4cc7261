// What the matrix product's kernels share: result[m, n] = a[m, k] b[k, n] + addend, summed in
// float32.
//
// Each operand is contiguous along one dimension, with 16-byte aligned lines `stride` elements
// apart. A line may be read, and a line of the result written, up to the end of its last vector.
// Grid: a workgroup for each tile of the result, times the splits of k. Each split has a result of
// its own.
#include "parameters.h"
#include "../common/bands.glsl"
#include "../common/floats.glsl"

PUSH_CONSTANTS(Parameters);

struct Tile {
  uint m;
  uint n;
  uint k_begin;
  uint k_end;
  Address result;
  bool surplus;
};

Tile own_tile() {
  uint tile_rows = ceil_div(p.m, TILE_M);
  uint tile_columns = ceil_div(p.n, TILE_N);
  uint split = group_index() / (tile_rows * tile_columns);
  uvec2 place =
      banded_tile(group_index() - split * tile_rows * tile_columns, tile_rows, tile_columns);
  uint k_begin = split * p.split_k;
  return Tile(place.x * TILE_M, place.y * TILE_N, k_begin, min(k_begin + p.split_k, p.k),
              p.result + split * p.split_bytes, split > 0 && k_begin >= p.k);
}

Address element(Address base, uint line, uint stride, uint index, uint item_bytes) {
  return base + (uint64_t(line) * stride + index) * item_bytes;
}

void store_result(Tile tile, uint row, uint column, vec4 x) {
  if (row >= p.m || column >= p.n) return;
  if (ADDEND)
    x += uintBitsToFloat(Vector(element(p.addend, row, p.addend_stride, column, 4)).value);
  uint item_bytes = FLOAT_RESULT ? 4 : ITEM_BYTES;
  uvec4 bits = floatBitsToUint(x);
  if (!FLOAT_RESULT) set_quad(bits, 0, x);
  store_unit(element(tile.result, row, p.result_stride, column, item_bytes), 4 * item_bytes, bits);
}
