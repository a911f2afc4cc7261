// The interface of the kernels that normalize rows. See normalize_rows.comp.
#include "../common/interface.h"

BEGIN_FAMILY(norm);

const uint SOFTMAX = 0;
const uint LOG_SOFTMAX = 1;
const uint LAYER_NORM = 2;
const uint RMS_NORM = 3;

BEGIN_CONSTANTS;  // TYPE is the result's
CONSTANT(3, uint, OP, SOFTMAX);
CONSTANT(4, uint, INPUT, FLOAT32);
CONSTANT(5, bool, BACKWARD, false);
CONSTANT(6, uint, WEIGHT, ABSENT);
CONSTANT(7, uint, BIAS, ABSENT);
CONSTANT(8, bool, WHOLE_VECTORS, false);  // each row has only whole ones
CONSTANT(9, uint, QUADS, 1);              // in a vector
CONSTANT(10, uint, BATCH, 2);             // vectors that a thread loads at once
CONSTANT(11, uint, SHUFFLED, 1);          // the lanes of a full subgroup, or 1
END_CONSTANTS;

// Tensors are contiguous and start at a vector.
struct Parameters {
  Address values;    // in a softmax's backward, its result
  Address gradient;  // of the result, with the type of `values`
  Address result;
  Address weight;
  Address bias;
  Address means;   // float32, written in forward and read in backward
  Address scales;  // likewise, the reciprocals of the deviations
  uint rows;
  uint width;
  uint lanes;  // threads for a row, a power of two; in `norm_weight_gradients`, rows for a thread
  float epsilon;
};
SHADER(normalize_rows, Parameters);
SHADER(norm_weight_gradients, Parameters);

END_FAMILY;
