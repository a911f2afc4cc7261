// The interface of the kernels for a few rows times a weight. See frame.glsl.
#ifndef GPUOPS_SHADERS_LINEAR_ROWS_H
#define GPUOPS_SHADERS_LINEAR_ROWS_H
#include "../formats/formats.h"
#include "../kv_cache/slots.h"

BEGIN_FAMILY(linear_rows);

const uint UNIT = 16;  // the items of `a` that a thread stages together
const uint MOST_PARTS = 4;

// What is made of the stored results. See outputs.glsl.
const uint NOTHING = 0;
const uint RESIDUAL = 1;
const uint SILU_GATE = 2;
const uint GELU_GATE = 3;
const uint ROPE = 4;

BEGIN_CONSTANTS;
CONSTANT(3, uint, TILE_M, 1);
CONSTANT(4, uint, TILE_K, 512);  // what is staged at once, in whole steps
CONSTANT(5, uint, LANES, 32);    // the threads of a team
CONSTANT(6, uint, SHUFFLED, 1);  // those of them that are in one subgroup
CONSTANT(7, uint, MOST_TURNS, 1);
CONSTANT(33, bool, PREFETCH, true);  // loads start early, which takes twice the registers
// Of the weight. See decoder.glsl.
CONSTANT(8, uint, FORMAT, FLOATS);
CONSTANT(9, uint, RUN, 8);
CONSTANT(10, uint, GROUP, 32);
CONSTANT(11, uint, BAND, 1);
CONSTANT(12, bool, WHOLE_VECTORS, true);  // in the rows of `a`
CONSTANT(13, bool, FLOAT_RESULT, false);
CONSTANT(14, uint, ADDEND_TYPE, ABSENT);
CONSTANT(15, bool, ADAPTED, false);
CONSTANT(16, bool, WHOLE_RANKS, true);  // an adapter's rows are whole vectors
CONSTANT(17, uint, CHOICES, 0);         // of experts, for each token
// Of the weights with which a token's choices are summed. Without them, each has a row of results.
CONSTANT(18, uint, SHARE_TYPE, ABSENT);
// A graph sets the rest. These come from norm.glsl, whose sum is repeated in its own order.
CONSTANT(19, uint, NORM_LANES, 0);
CONSTANT(20, uint, NORM_SHUFFLED, 1);
CONSTANT(21, uint, NORM_HELD, 1);
CONSTANT(22, uint, NORM_WEIGHT_TYPE, ABSENT);
CONSTANT(23, uint, ROTATION, 0);  // the block of hadamard.glsl; only for int8
// The first tile of each further part, or 0.
CONSTANT(24, uint, SECOND_PART, 0);
CONSTANT(25, uint, THIRD_PART, 0);
CONSTANT(26, uint, FOURTH_PART, 0);
CONSTANT(27, uint, EPILOGUE, NOTHING);
// One thread finishes a pair of columns: GAP apart, or with TWINS one from each of two parts.
CONSTANT(28, uint, GAP, 1);
CONSTANT(29, bool, TWINS, false);
CONSTANT(30, uint, ANGLE_TYPE, FLOAT32);
CONSTANT(31, uint, INDEX_BYTES, 0);  // of the caches' positions, if there are caches
CONSTANT(32, bool, RING, false);
END_CONSTANTS;

// One weight's product: result = alpha a weight^T + addend. Strides are in elements.
struct Part {
  Address codes;
  Address terms[2];
  Address result;
  Address addend;
  uint first_row;  // of the weight
  uint n;
  uint result_row;
  uint result_column;
  uint addend_row;
  uint addend_column;
};

// hidden up^T, which is added to the sums.
struct Adapter {
  Address hidden;
  Address up;
  uint hidden_row;
  uint up_row;
  uint rank;
  uint unused;
};

// Where a part's results go on to. An address of 0 stands for nowhere.
struct Outlet {
  Address finished;  // contiguous: what the epilogue makes
  Slots slots;
};

// Only for the constants that need it. If it were READ_ONLY, its loads could be put off.
IN_MEMORY(8, Extras) {
  Part parts[MOST_PARTS];
  Adapter adapters[MOST_PARTS];
  Outlet outlets[MOST_PARTS];
  Address operands[2];  // a contiguous residual, or the cosines and the sines
  Address shares;       // contiguous
  uint angle_row;
  float epsilon;
  float weight_offset;
};

struct Parameters {
  Part part;  // unless there are several
  Address a;
  Address norm_weight;
  Address choices;  // contiguous int64, which are clamped
  ADDRESS_OF(Extras) extras;
  uint m;
  uint k;
  uint a_row;
  uint line;  // a float weight's stride, or a packed one's padded columns
  uint turns;
  uint experts;
  uint expert_rows;
  float alpha;
};
SHADER(linear_rows, Parameters);
SHADER(linear_rows_fixed, Parameters);
SHADER(linear_rows_int8, Parameters);

END_FAMILY;
#endif
