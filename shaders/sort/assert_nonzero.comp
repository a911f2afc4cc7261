// Raises a fault if any of some evenly spaced values is zero. A thread takes one.
#include "parameters.h"
#include "../common/fault.glsl"
#include "../common/values.glsl"
#include "order.glsl"
PUSH_CONSTANTS(AssertParameters);

void main() {
  uint i = group_index() * THREADS + gl_LocalInvocationIndex;
  if (i >= p.count) return;
  if (!is_nonzero(TYPE, load_item(TYPE, at(p.values, i, p.stride)))) raise_fault(p.fault, 0, 0);
}
