// Copies bits between two layouts of up to four dimensions, innermost first. A thread moves one
// unit. Addresses and strides are multiples of UNIT_BYTES.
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

#ifndef __cplusplus
PUSH_CONSTANTS(Parameters);

void main() {
  uint rest = group_index() * THREADS + gl_LocalInvocationIndex;
  if (rest >= p.units) return;
  Address from = p.from;
  Address to = p.to;
  [[unroll]] for (uint d = 0; d < DIMS; ++d) {
    uint outer = d + 1 < DIMS ? rest / p.sizes[d] : 0;
    uint index = rest - outer * p.sizes[d];
    from += index * p.from_strides[d];
    to += index * p.to_strides[d];
    rest = outer;
  }
  store_unit(to, UNIT_BYTES, load_unit(from, UNIT_BYTES));
}
#endif
