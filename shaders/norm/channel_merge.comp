// Merges the pieces of one statistic in each workgroup, in a fixed order. See channels.h.
#include "channels.h"
PUSH_CONSTANTS(MergeParameters);
#include "channel_moments.glsl"

void update_running(uint which, uint channel, float value) {
  uint type = p.problem.running_type;
  float moved = (1 - p.momentum) * load_float(type, p.running[which], channel) + p.momentum * value;
  store_item(type, at(p.running[which], channel, BYTES_OF(type)), uvec2(real_bits(type, moved), 0));
}

void main() {
  if (group_index() >= p.groups.count) return;
  uint statistic = p.groups.first + group_index();
  uint pieces = count_pieces();
  uint lines = has(OVER_BATCH) ? p.problem.batches : p.problem.group_channels;
  vec3 own = vec3(0);
  for (uint i = gl_LocalInvocationIndex; i < lines * pieces; i += THREADS) {
    uint line = has(OVER_BATCH) ? i / pieces * p.problem.channels + statistic
                                : statistic * lines + i / pieces;
    vec2 sums = uintBitsToFloat(Pair(at(p.pieces, line * pieces + i % pieces, 8)).value);
    if (BACKWARD && !has(OVER_BATCH))
      sums *= parameter_of(WEIGHTED, p.weight, line % p.problem.channels, 1);
    own = merged(own, vec3(sums, places_of(i % pieces)));
  }
  vec3 all = merged_over(gl_LocalInvocationIndex, THREADS, 1, own);
  if (gl_LocalInvocationIndex != 0) return;
  Float(at(p.results[0], statistic, 4)).value = all.x;
  Float(at(p.results[1], statistic, 4)).value =
      BACKWARD ? all.y : inversesqrt(all.y / all.z + p.problem.epsilon);
  if (BACKWARD || !has(RUNNING)) return;
  update_running(0, statistic, all.x);
  update_running(1, statistic, all.y / (all.z - 1));
}
