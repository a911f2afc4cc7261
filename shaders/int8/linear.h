// The interface of int8_linear's kernels. See linear.glsl.
#include "../common/interface.h"

BEGIN_FAMILY(int8_linear);

// The packed tile that the kernels take.
const uint PACK_ROWS = 64;
const uint PACK_COLUMNS = 32;

BEGIN_CONSTANTS;
#include "../product/tile_constants.h"
CONSTANT(13, uint, BIAS_TYPE, ABSENT);
// The kernel sums the codes as it reads them, which spares it a dispatch and their partial sums.
CONSTANT(14, bool, OWN_SUMS, false);
// int8_linear_rows.comp
CONSTANT(15, uint, HELD, 4);
// int8_linear_tiles.comp
CONSTANT(18, uint, SPAN, 8);
END_CONSTANTS;

struct Operand {
  Address codes;
  Address sums;  // int32, one a row; unused with OWN_SUMS
  Address scale;
  Address offset;
};

struct Parameters {
  Operand x;
  Operand w;
  Address bias;
  Address result;
  uint result_stride;
  uint m;
  uint n;
  uint k;
};
SHADER(int8_linear_rows, Parameters);
SHADER(int8_linear_tiles, Parameters);
SHADER(int8_linear_khr, Parameters);

struct SumParameters {
  Address partial_sums;
  uint64_t stride;  // in bytes, between column tiles
  Address totals;
  uint row_tiles;
  uint column_tiles;
};
SHADER(int8_row_sums, SumParameters);

END_FAMILY;
