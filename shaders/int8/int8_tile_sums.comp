// sums[j, row] = the sum of the row's codes in column tile j, for tiles whose rows do not map onto
// the lanes of a subgroup. A thread for each sum; a workgroup has THREADS rows of one column tile.
#include "packing.h"
#include "tiles.glsl"

PUSH_CONSTANTS(SumParameters);

void main() {
  uint row_groups = ceil_div(p.tiles.padded_rows, THREADS);
  uint tile = group_index() / row_groups;
  uint row = (group_index() - tile * row_groups) * THREADS + gl_LocalInvocationIndex;
  if (tile >= p.tiles.column_tiles || row >= p.tiles.padded_rows) return;
  Address codes = at(tile_row_address(p.tiles, row), tile, tile_bytes(p.tiles));
  int sum = 0;
  for (uint column = 0; column < p.tiles.tile_columns; column += 4) {
    ivec4 quad = ivec4(Word(codes + column).value) << ivec4(24, 16, 8, 0) >> 24;
    sum += quad.x + quad.y + quad.z + quad.w;
  }
  Word(at(p.sums, row, 4) + tile * p.sums_stride).value = uint(sum);
}
