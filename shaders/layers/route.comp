// A router's choice: the CHOICES largest of a token's logits, in topk's order, and their softmax.
// That is over all the experts, or with NORMALIZED over the chosen. A workgroup takes a token.
#include "../common/interface.h"

BEGIN_FAMILY(route);

const uint MOST_EXPERTS = 1024;

BEGIN_CONSTANTS;
CONSTANT(3, uint, EXPERTS, 8);
CONSTANT(4, uint, CHOICES, 2);
CONSTANT(5, bool, NORMALIZED, true);
CONSTANT(6, bool, FLOAT_SHARES, false);
END_CONSTANTS;

// All are contiguous.
struct Parameters {
  Address logits;
  Address shares;
  Address choices;  // int64
  uint tokens;
};
SHADER(route, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/values.glsl"
// After values.glsl
#include "../sort/order.glsl"

PUSH_CONSTANTS(Parameters);

shared uint keys[EXPERTS];
shared uint ranked[EXPERTS];

float logit_of(uint expert) {
  return real_of_key(keys[expert]);
}

void main() {
  uint token = group_index();
  if (token >= p.tokens) return;
  Address logits = at(p.logits, token, EXPERTS * ITEM_BYTES);
  for (uint i = gl_LocalInvocationIndex; i < EXPERTS; i += THREADS)
    keys[i] = order_key(FLOAT32, uvec2(floatBitsToUint(load_float(TYPE, logits, i)))).x;
  barrier();
  for (uint i = gl_LocalInvocationIndex; i < EXPERTS; i += THREADS) {
    uint rank = 0;
    for (uint other = 0; other < EXPERTS; ++other)
      rank += uint(other < i ? keys[other] >= keys[i] : keys[other] > keys[i]);
    ranked[rank] = i;
  }
  barrier();
  for (uint i = gl_LocalInvocationIndex; i < CHOICES; i += THREADS) {
    float top = logit_of(ranked[0]);
    float sum = 0;
    for (uint rank = 0; rank < (NORMALIZED ? CHOICES : EXPERTS); ++rank)
      sum += exp(logit_of(ranked[rank]) - top);
    float share = exp(logit_of(ranked[i]) - top) / sum;
    uint place = token * CHOICES + i;
    Long(at(p.choices, place, 8)).value = int64_t(ranked[i]);
    if (FLOAT_SHARES) {
      Float(at(p.shares, place, 4)).value = share;
    } else {
      store_float(p.shares, place, share);
    }
  }
}
#endif
