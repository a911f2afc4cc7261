// The interface of the matrix product's kernels. See matmul.glsl.
#include "../common/interface.h"

BEGIN_FAMILY(matmul);

BEGIN_CONSTANTS;
#include "../common/product.h"
CONSTANT(13, bool, FLOAT_RESULT, true);  // else it has the operands' TYPE
CONSTANT(14, bool, ADDEND, false);
CONSTANT(15, bool, A_ALONG_K, true);  // whether k is the contiguous dimension
CONSTANT(16, bool, B_ALONG_K, true);
// matmul.comp
CONSTANT(17, uint, COLUMN_QUADS, 2);
END_CONSTANTS;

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
SHADER(matmul, Parameters);
SHADER(matmul_khr, Parameters);

struct SumParameters {
  Address values;
  Address addend;  // float32
  Address result;
  uint64_t layer_bytes;
  uint value_stride;
  uint addend_stride;
  uint result_stride;
  uint layers;
  uint rows;
  uint row_quads;
};
SHADER(matmul_sum_splits, SumParameters);

END_FAMILY;
