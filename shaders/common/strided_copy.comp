// Copies bits between two layouts of up to four dimensions, innermost first. A thread moves one
// unit. Addresses and strides are multiples of UNIT_BYTES.
#include "strided_copy.h"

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
