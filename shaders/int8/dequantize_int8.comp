// result[row, column] = code * scale[row] + offset[row], from int8 tiles to contiguous rows.
// A thread for each four columns; `row_groups` workgroups for each row.
#include "packing.h"
#include "../common/floats.glsl"
#include "tiles.glsl"

PUSH_CONSTANTS(DequantizeParameters);

void main() {
  uint row = group_index() / p.row_groups;
  uint column = ((group_index() - row * p.row_groups) * THREADS + gl_LocalInvocationIndex) * 4;
  if (row >= p.rows || column >= p.columns) return;
  uint tile = column / p.tiles.tile_columns;
  Address codes = at(tile_row_address(p.tiles, row), tile, tile_bytes(p.tiles));
  uint word = Word(codes + (column - tile * p.tiles.tile_columns)).value;
  float scale = Float(at(p.scale, row, 4)).value;
  float offset = Float(at(p.offset, row, 4)).value;

  vec4 x = vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24) * scale + offset;
  // A constant row comes back exactly, even if arithmetic would flush it.
  if (floatBitsToUint(scale) == 0) x = vec4(offset);

  store_quad(p.result + uint64_t(row) * p.columns * ITEM_BYTES, column / 4, p.columns, x);
}
