// Multiplies and adds, to time the device. Each thread does FLOPS operations in registers.
#include "interface.h"

BEGIN_FAMILY(probe);

BEGIN_CONSTANTS;
END_CONSTANTS;

const uint ROUNDS = 1024;
const uint CHAINS = 4;  // of four floats each
const uint FLOPS = 2 * ROUNDS * CHAINS * 4;

struct Parameters {
  Address result;
  float factor;
};
SHADER(speed_probe, Parameters);

END_FAMILY;

#ifndef __cplusplus
PUSH_CONSTANTS(Parameters);

void main() {
  vec4 x[CHAINS];
  [[unroll]] for (uint i = 0; i < CHAINS; ++i)
    x[i] = vec4(0, 1, 2, 3) + (gl_LocalInvocationIndex + 4 * i);
  [[dont_unroll]] for (uint round = 0; round < ROUNDS; round += 16) {
    [[unroll]] for (uint i = 0; i < 16 * CHAINS; ++i)
      x[i % CHAINS] = fma(x[i % CHAINS], x[i % CHAINS], vec4(p.factor));
  }
  // It never is, which the compiler cannot know.
  if (dot(x[0] + x[1], x[2] + x[3]) < 0) Float(p.result).value = 0;
}
#endif
