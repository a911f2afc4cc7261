// The two sums of each piece of a batch norm or group norm. See channels.h.
#include "channel_pieces.glsl"

vec2 sums[OWN_CHANNELS];
vec2 moments[OWN_CHANNELS];
float count = 0;

// Welford's update, with all of a channel's elements in the vector at once.
void take(uint vector, uvec4 x) {
  const uint EACH = ITEMS / OWN_CHANNELS;
  FOR(i, EACH) count += float(is_own(vector, i));
  FOR(c, OWN_CHANNELS) {
    precise float gaps[EACH];
    float shift = 0;
    FOR(i, EACH) {
      gaps[i] = is_own(vector, i) ? value_of(x, c + i) - sums[c].x : 0;
      shift += gaps[i];
    }
    shift = count == 1 ? shift : shift / count;
    sums[c].x += shift;
    FOR(i, EACH) sums[c].y += gaps[i] * (gaps[i] - shift);
  }
}

void take(uint vector, uvec4 x, uvec4 upstream) {
  FOR(i, ITEMS) {
    uint c = i % OWN_CHANNELS;
    precise float gap = value_of(x, i) - moments[c].x;
    sums[c] += is_own(vector, i) ? value_of(upstream, i) * vec2(1, gap) : vec2(0);
  }
}

void main() {
  if (group_index() >= p.groups.count) return;
  find_piece();
  FOR(c, OWN_CHANNELS) {
    sums[c] = vec2(0);
    if (BACKWARD) moments[c] = moments_of(first_channel + c);
  }
  // The first vector's squares would cancel about a mean that is far from its elements.
  if (!BACKWARD && !CHANNELS_LAST) sums[0].x = load_float(TYPE, p.x, elements.x);
  FOR_TURNS(first) {
    uvec4 x[TOGETHER];
    uvec4 upstream[TOGETHER];
    FOR(turn, TOGETHER) {
      x[turn] = load_vector(p.x, first + turn * vector_step);
      if (BACKWARD) upstream[turn] = load_vector(p.upstream, first + turn * vector_step);
    }
    FOR(turn, TOGETHER) {
      uint vector = first + turn * vector_step;
      if (vector >= end_vector) continue;
      if (BACKWARD) {
        take(vector, x[turn], upstream[turn]);
      } else {
        take(vector, x[turn]);
      }
    }
  }
  FOR(c, OWN_CHANNELS) {
    if (BACKWARD) sums[c].y *= moments[c].y;
    vec3 all = merged_over(sharer, 1u << p.sharer_bits,
                           CHANNELS_LAST ? THREADS >> p.sharer_bits : 1, vec3(sums[c], count));
    uint index = (batch * p.problem.channels + first_channel + c) * count_pieces() + piece;
    if (exists && sharer == 0) Pair(at(p.result, index, 8)).value = floatBitsToUint(all.xy);
  }
}
