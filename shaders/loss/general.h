// The interface of general_cross_entropy.comp.
#include "../common/interface.h"

BEGIN_FAMILY(general_loss);

BEGIN_CONSTANTS;
CONSTANT(3, uint, HELD, 4);  // quads of logits in a thread's registers
CONSTANT(4, uint, WAYS, 1);  // threads that share a row's classes
CONSTANT(5, bool, ALONG_CLASSES, false);
CONSTANT(6, bool, WHOLE_QUADS, true);
CONSTANT(7, uint, TARGET_TYPE, ABSENT);  // of probabilities
CONSTANT(8, uint, INDEX_BYTES, 8);
CONSTANT(9, uint, WEIGHT_TYPE, ABSENT);
CONSTANT(10, bool, SMOOTHED, false);
CONSTANT(11, bool, SCALED, false);
CONSTANT(12, bool, CAPPED, false);
CONSTANT(13, bool, ARGMAX, false);
// What it writes.
CONSTANT(14, bool, LOSS, false);
CONSTANT(15, bool, GRADIENT, false);
CONSTANT(16, bool, TARGET_GRADIENT, false);
CONSTANT(17, bool, HAS_STATE, false);  // which LOSS writes, and the others then read
CONSTANT(18, bool, RESCALE, false);    // the logits hold a gradient, and are only multiplied
CONSTANT(19, bool, EXACT, false);      // a row is one batch, with no step to spare
CONSTANT(20, uint, SHUFFLED, 1);       // the ways that are in one subgroup, along classes
END_CONSTANTS;

// A row's largest x, the log of its sum of exp(x - largest), and the factor of those terms in the
// gradient.
const uint STATE_FLOATS = 3;

// [outer, inner, class]. Either classes or inner positions are neighbours, and `across` is the
// stride of the other. Strides are in bytes.
struct Planes {
  Address address;
  uint64_t outer;
  uint64_t across;
};

READ_ONLY IN_MEMORY(8, Problem) {
  Planes logits;
  Planes probabilities;
  Planes gradient;
  Planes target_gradient;  // float32
  // These have an entry for each row of the whole loss.
  Address indices;
  Address upstream;
  Address state;
  Address losses;
  Address stats;
  Address weight;
  Address denominator;
  int64_t ignore_index;
};

struct Transform {
  float softcap;
  float logit_scale;
};

struct Parameters {
  ADDRESS_OF(Problem) problem;
  Transform row;
  uint first_row;
  uint outer_rows;  // from one outer position to the next
  uint outers;
  uint inners;
  uint classes;
  uint upstream_stride;
  float smoothing;
  float z_loss;
  float grad_scale;
};
SHADER(general_cross_entropy, Parameters);

END_FAMILY;
