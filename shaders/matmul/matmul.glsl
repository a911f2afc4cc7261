// What the matrix product's kernels share: result[m, n] = a[m, k] b[k, n] + addend, summed in
// float32. Mirrors csrc/ops/matmul/kernels.cpp.
//
// Each operand is contiguous along one dimension, with 16-byte aligned lines `stride` elements
// apart. A line may be read, and a line of the result written, up to the end of its last vector.
// Grid: a workgroup for each tile of the result, times the splits of k. Each split has a result of
// its own.
#include "../common/bands.glsl"
#include "../common/floats.glsl"

layout(constant_id = 3) const bool FLOAT_RESULT = true;  // else it has the operands' TYPE
layout(constant_id = 4) const bool ADDEND = false;
layout(constant_id = 5) const bool A_ALONG_K = true;  // whether k is the contiguous dimension
layout(constant_id = 6) const bool B_ALONG_K = true;
layout(constant_id = 7) const uint TILE_M = 128;
layout(constant_id = 8) const uint TILE_N = 128;
layout(constant_id = 9) const uint TILE_K = 16;

struct Parameters {
  Address a;
  Address b;
  Address result;
  Address addend;        // float32
  uint64_t split_bytes;  // between the splits' results
  uint a_stride;
  uint b_stride;
  uint result_stride;
  uint addend_stride;  // 0 repeats one row
  uint m;
  uint n;
  uint k;
  uint split_k;  // a multiple of TILE_K
};
PUSH_CONSTANTS(Parameters p);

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
