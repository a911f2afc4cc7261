// The result of a batch norm or group norm, or its input's gradient. See channels.h.
#include "channel_pieces.glsl"

// result = (x - [0]) [1] + [2] + upstream [3]
vec4 factors[OWN_CHANNELS];

vec4 factors_of(uint channel) {
  vec2 moments = moments_of(channel);
  float weight = parameter_of(WEIGHTED, p.weight, channel, 1);
  if (!BACKWARD)
    return vec4(moments.x, moments.y * weight, parameter_of(BIASED, p.bias, channel, 0), 0);
  uint lines = has(OVER_BATCH) ? p.problem.batches : p.problem.group_channels;
  // A group's sums have been weighed.
  float scale = -moments.y * (has(OVER_BATCH) ? weight : 1) / float(lines * p.problem.places);
  return vec4(moments.x, scale * Float(at(p.sums[1], statistic_of(channel), 4)).value * moments.y,
              scale * Float(at(p.sums[0], statistic_of(channel), 4)).value, moments.y * weight);
}

void finish(uint vector, uvec4 x, uvec4 upstream) {
  vec4 quads[2] = vec4[](vec4(0), vec4(0));
  FOR(i, ITEMS) {
    vec4 own = factors[i % OWN_CHANNELS];
    precise float gap = value_of(x, i) - own.x;
    float y = gap * own.y + own.z;
    quads[i / 4][i % 4] = BACKWARD ? value_of(upstream, i) * own.w + (has(RUNNING) ? 0 : y) : y;
  }
  [[dont_flatten]] if (is_own(vector, 0) && is_own(vector, ITEMS - 1)) {
    uvec4 bits = uvec4(0);
    FOR(quad, (ITEMS + 3) / 4) set_quad(bits, quad, quads[quad]);
    store_unit(at(p.result, vector, ITEMS * ITEM_BYTES), ITEMS * ITEM_BYTES, bits);
  } else {
    FOR(i, ITEMS) {
      if (is_own(vector, i)) store_float(p.result, vector * ITEMS + i, quads[i / 4][i % 4]);
    }
  }
}

void main() {
  if (group_index() >= p.groups.count) return;
  find_piece();
  if (!exists) return;
  FOR(c, OWN_CHANNELS) factors[c] = factors_of(first_channel + c);
  FOR_TURNS(first) {
    uvec4 x[TOGETHER];
    uvec4 upstream[TOGETHER];
    FOR(turn, TOGETHER) {
      x[turn] = load_vector(p.x, first + turn * vector_step);
      upstream[turn] = BACKWARD ? load_vector(p.upstream, first + turn * vector_step) : uvec4(0);
    }
    FOR(turn, TOGETHER) {
      uint vector = first + turn * vector_step;
      if (vector < end_vector) finish(vector, x[turn], upstream[turn]);
    }
  }
}
