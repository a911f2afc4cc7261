// The interface of the kernels that make the packed form.
#include "../common/interface.h"

BEGIN_FAMILY(packing);

// Where a row's scale comes from.
const uint GIVEN = 0;
const uint FROM_RANGE = 1;
const uint SYMMETRIC = 2;

BEGIN_CONSTANTS;
CONSTANT(3, uint, SCALES, GIVEN);
CONSTANT(4, uint, TILE_ROWS, 64);
CONSTANT(5, uint, TILE_COLUMNS, 32);
CONSTANT(6, uint, GROUP_ROWS, 8);
CONSTANT(7, uint, LANES, 4);
CONSTANT(8, uint, HELD, 4);
// Subgroups are full, and LANES vectors are one row of a tile. Else int8_tile_sums.comp follows.
CONSTANT(9, bool, SUMS, false);
CONSTANT(10, bool, WHOLE_VECTORS, true);  // rows are aligned and end with a vector
// A row is whole batches of whole tiles, and just one unless the scales are given. Instructions
// bound the kernel, and many are checks.
CONSTANT(11, bool, EXACT, false);
CONSTANT(12, bool, C4, false);  // a row's quads lie `quad_stride` apart
END_CONSTANTS;

// The packed layout: int8 [row tiles, column tiles, tile_rows, tile_columns], contiguous.
struct Tiles {
  Address data;
  uint tile_rows;
  uint tile_columns;
  uint column_tiles;
  uint padded_rows;
};

struct QuantizeParameters {
  Rows x;
  uint64_t quad_stride;
  Tiles tiles;
  Address sums;
  uint64_t sums_stride;  // in bytes, between column tiles
  Address scale;
  Address offset;
  Address given_scale;
  Address given_offset;  // or 0
  uint given_scale_stride;
  uint given_offset_stride;
  uint rows;
  uint columns;
};
SHADER(quantize_pack_int8, QuantizeParameters);

struct SumParameters {
  Tiles tiles;
  Address sums;
  uint64_t sums_stride;  // in bytes, between column tiles
};
SHADER(int8_tile_sums, SumParameters);

END_FAMILY;
