// The interface of reduce.comp.
#include "../common/groups.h"
#include "../common/types.h"
#include "ops.h"

BEGIN_FAMILY(reduce);

BEGIN_CONSTANTS;  // TYPE is the result's
CONSTANT(3, uint, OP, SUM);
CONSTANT(4, uint, INPUT, FLOAT32);
CONSTANT(5, bool, ALONG, true);    // the reduced dimension is contiguous
CONSTANT(6, bool, SECOND, false);  // also an extreme's index, or the mean beside a variance
CONSTANT(7, uint, ITEMS, 4);       // in a load
END_CONSTANTS;

const uint STATE_BYTES = 16;

// The input is [outer, inner, depth], and the results [outer, inner]. Strides are in bytes.
struct Parameters {
  Address values;
  Address result;
  Address second;
  Address states;  // [splits, outer, inner], if there are several splits
  uint64_t outer_stride;
  uint64_t inner_stride;
  uint64_t step;
  uint64_t depth;
  uint inner;
  uint results;
  uint run;    // how many neighbouring results a thread has: ITEMS or 1
  uint lanes;  // threads that share a result, a power of two
  uint split_groups;
  uint splits;
  uint span;     // each split's share of the depth
  uint merging;  // whether to read `states` instead of `values`
  float divisor;
  float exponent;
  Groups groups;
};
SHADER(reduce, Parameters);

END_FAMILY;
