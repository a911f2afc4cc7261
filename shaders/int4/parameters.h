// The interface of the 4-bit kernels. codes.glsl describes the packed form.
#include "../common/interface.h"

BEGIN_FAMILY(int4);

BEGIN_CONSTANTS;
CONSTANT(3, bool, WHOLE_VECTORS, true);  // the floating rows are aligned, and end with a vector
// int4_linear_rows.comp
CONSTANT(4, uint, BIAS_TYPE, ABSENT);
CONSTANT(5, uint, ROWS, 1);        // of x, for a workgroup
CONSTANT(6, uint, FEATURES, 4);    // for a thread
CONSTANT(7, uint, LANES, 1);       // threads that share those features
CONSTANT(8, uint, STEP_WORDS, 4);  // of codes, read at once; they lie in one group
CONSTANT(9, uint, GROUP_WORDS, 4);
CONSTANT(10, uint, SHUFFLED, 1);  // those of the lanes that are in one subgroup
END_CONSTANTS;

const uint WORD_CODES = 8;

struct Packed {
  Address codes;
  Address scales;
  uint rows;
  uint columns;
  uint groups;  // in a row
  uint group_words;
};

struct ConvertParameters {
  Packed packed;
  Rows floats;
};
SHADER(quantize_pack_int4, ConvertParameters);
SHADER(dequantize_int4, ConvertParameters);

struct LinearParameters {
  Packed weight;
  Rows x;
  Address bias;
  Address result;
  uint result_stride;
  uint rows;
};
SHADER(int4_linear_rows, LinearParameters);

END_FAMILY;
