// Solves a x = b in place of b, for a batch of small triangular float32 matrices, by substitution.
// Both are contiguous. A thread takes one column of b, and reads back what it has stored.
#include "../common/groups.h"

BEGIN_FAMILY(linalg);

BEGIN_CONSTANTS;
CONSTANT(3, bool, UPPER, false);
CONSTANT(4, bool, UNIT_DIAGONAL, false);
END_CONSTANTS;

struct Parameters {
  Address a;
  Address b;
  Groups groups;
  uint matrices;
  uint size;
  uint columns;
};
SHADER(substitute, Parameters);

END_FAMILY;

#ifndef __cplusplus
PUSH_CONSTANTS(Parameters);

uint in_order(uint step) {
  return UPPER ? p.size - 1 - step : step;
}

void main() {
  uint thread = (p.groups.first + group_index()) * THREADS + gl_LocalInvocationIndex;
  uint matrix = thread / p.columns;
  if (group_index() >= p.groups.count || matrix >= p.matrices) return;
  Address a = at(p.a, matrix, 4 * p.size * p.size);
  Address column = p.b + (uint64_t(matrix) * p.size * p.columns + thread % p.columns) * 4;
  for (uint step = 0; step < p.size; ++step) {
    Address row = at(a, in_order(step), 4 * p.size);
    Float own = Float(at(column, in_order(step), 4 * p.columns));
    float x = own.value;
    for (uint earlier = 0; earlier < step; ++earlier) {
      uint j = in_order(earlier);
      x = fma(-Float(row + 4 * j).value, Float(at(column, j, 4 * p.columns)).value, x);
    }
    own.value = UNIT_DIAGONAL ? x : x / Float(row + 4 * in_order(step)).value;
  }
}
#endif
