// The interface of rms_norm's kernels. See rms_norm.comp.
#include "../common/interface.h"

BEGIN_FAMILY(rms_norm);

BEGIN_CONSTANTS;
CONSTANT(3, uint, WEIGHT_TYPE, FLOAT32);
CONSTANT(4, bool, BACKWARD, false);
CONSTANT(5, bool, WEIGHT_GRADIENT, false);
CONSTANT(6, bool, WHOLE_VECTORS, true);
CONSTANT(7, uint, LANES, 1);     // threads for a row
CONSTANT(8, uint, SHUFFLED, 1);  // those of them that are in one subgroup
CONSTANT(9, uint, HELD, 1);      // vectors in a thread's registers
CONSTANT(10, uint, SLICES, 1);   // workgroups for a row that is wider than that
// Forward alone, with whole vectors and one slice. A graph sets them; see csrc/runtime/fusion.cpp.
CONSTANT(11, bool, ADDS, false);  // it normalizes x + upstream, which it also stores in `parts`
CONSTANT(12, uint, ROTATION, 0);  // the block of hadamard.glsl, which turns `result` into `rotated`
END_CONSTANTS;

struct Parameters {
  Rows x;
  Rows upstream;
  Address weight;
  Address result;  // contiguous
  Address parts;   // of the weight's gradient: float32 [bundle, width rounded up to 8]
  Address rotated;
  uint rows;
  uint width;
  uint turns;  // rows for each team
  float epsilon;
  float weight_offset;
};
SHADER(rms_norm, Parameters);

// Threads across the parts; the rest of a workgroup go down them.
const uint SUM_QUADS = 4;

struct SumParameters {
  Address parts;
  Address result;
  uint count;
  uint width;
};
SHADER(rms_norm_sum, SumParameters);

END_FAMILY;
