// The interface of strided_copy.comp.
#include "interface.h"

BEGIN_FAMILY(copy);

BEGIN_CONSTANTS;
CONSTANT(3, uint, UNIT_BYTES, 16);
CONSTANT(4, uint, DIMS, 1);
END_CONSTANTS;

const uint MAX_DIMS = 4;

struct Parameters {
  Address to;
  Address from;
  uint64_t to_strides[MAX_DIMS];
  uint64_t from_strides[MAX_DIMS];
  uint sizes[MAX_DIMS];
  uint units;
};
SHADER(strided_copy, Parameters);

END_FAMILY;
