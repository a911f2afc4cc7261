// The interface of the norms' kernels. See norm.glsl.
#ifndef GPUOPS_SHADERS_NORM_H
#define GPUOPS_SHADERS_NORM_H
#include "../common/interface.h"

BEGIN_FAMILY(norm);

BEGIN_CONSTANTS;
CONSTANT(3, uint, WEIGHT_TYPE, ABSENT);
CONSTANT(4, uint, BIAS_TYPE, ABSENT);
CONSTANT(5, bool, BACKWARD, false);
CONSTANT(6, uint, GRADIENTS, 0);  // 1 for the weight's, and 2 for the bias's too
CONSTANT(7, bool, SAVED, false);  // forward writes the rows' statistics, and backward reads them
CONSTANT(8, bool, WHOLE_VECTORS, true);
CONSTANT(9, uint, LANES, 1);      // threads for a row
CONSTANT(10, uint, SHUFFLED, 1);  // those of them that are in one subgroup
CONSTANT(11, uint, HELD, 1);      // vectors in a thread's registers
CONSTANT(12, bool, WIDE, false);  // a row is several such slices
// A graph sets these, in a forward call with whole vectors and none of the above.
CONSTANT(13, bool, ADDS, false);  // it normalizes x + upstream, which it also stores
CONSTANT(14, uint, ROTATION, 0);  // the block of hadamard.glsl; the result may then be dropped
CONSTANT(15, bool, ADDS_AFTER, false);  // it also stores the result + upstream
END_CONSTANTS;

// Places in `extras`. No call has two that share one.
const uint MEANS = 0;   // float32, one for each row
const uint SCALES = 1;  // likewise, the reciprocals of the deviations
const uint BIAS = 2;
const uint PARTS = 2;  // float32 [bundle, GRADIENTS, width rounded up to 8]
const uint SUM = 0;
const uint ROTATED = 2;

struct Parameters {
  Rows x;
  Rows upstream;
  Address weight;
  Address result;  // contiguous
  Address extras[3];
  uint rows;
  uint width;
  uint turns;  // rows for each team
  float epsilon;
  float weight_offset;
};
SHADER(layer_norm, Parameters);
SHADER(rms_norm, Parameters);

// Threads across the parts; the rest of a workgroup go down them.
const uint SUM_QUADS = 4;

struct SumParameters {
  Address parts;
  Address result;
  uint count;
  uint width;
};
SHADER(norm_sum, SumParameters);

END_FAMILY;
#endif
