// What the two passes of the norm of each tensor in a list share.
#include "parameters.h"

PUSH_CONSTANTS(NormParameters);

#include "table.glsl"

shared float partials[THREADS];

// The values are not negative, so the larger has the larger bits, and NaN the largest.
float combined(float a, float b) {
  if (OPERATION != NORM_INFINITY) return a + b;
  return uintBitsToFloat(max(floatBitsToUint(a), floatBitsToUint(b)));
}

// Only the first thread gets the result.
float combined_over_workgroup(float value) {
  uint thread = gl_LocalInvocationIndex;
  for (uint distance = THREADS / 2; distance > 0; distance /= 2) {
    if (thread >= distance && thread < 2 * distance) partials[thread] = value;
    barrier();
    if (thread < distance) value = combined(value, partials[thread + distance]);
  }
  return value;
}
