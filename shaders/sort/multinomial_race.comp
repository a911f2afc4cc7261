// speed = weight / E, for exponential E. The order of a row's speeds is a draw without replacement.
// Only a weight of zero gives a speed of zero. A thread takes four contiguous weights.
#include "parameters.h"
#include "../common/fault.glsl"
#include "../common/philox.glsl"
#include "../common/values.glsl"
#include "order.glsl"
#include "race.glsl"
PUSH_CONSTANTS(RaceParameters);

void main() {
  if (group_index() >= p.groups.count) return;
  uint64_t quad = uint64_t(p.groups.first + group_index()) * THREADS + gl_LocalInvocationIndex;
  uvec4 words = philox(p.seed, p.offset, quad);
  [[unroll]] for (uint j = 0; j < 4; ++j) {
    uint64_t i = 4 * quad + j;
    if (i >= p.count) return;
    uvec2 bits = load_item(TYPE, p.weights + i * ITEM_BYTES);
    float weight = as_real(TYPE, bits);
    if (!(weight >= 0) || isinf(weight)) raise_fault(p.fault, 0, 0);
    Float(p.speeds + i * 4).value = is_nonzero(TYPE, bits) ? speed_of(weight, words[j]) : 0;
  }
}
