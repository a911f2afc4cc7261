// How threads share the pieces of a batch norm or group norm. See channels.h.
//
// They take aligned vectors. With the channels last, a vector holds one place of ITEMS channels.
// Otherwise it holds places of one channel, and those at a piece's ends hold others' too.
#include "channels.h"
PUSH_CONSTANTS(Parameters);
#include "channel_moments.glsl"

const uint OWN_CHANNELS = CHANNELS_LAST ? ITEMS : 1;
const uint TOGETHER = 4;

#define FOR_TURNS(first)                                              \
  [[dont_unroll]] for (uint first = first_vector; first < end_vector; \
                       first += TOGETHER * vector_step)

bool exists;
uint sharer;
uint batch;
uint first_channel;
uint piece;
uint first_vector;
uint vector_step;
uint end_vector;
uvec2 elements;  // the piece's first, and their number

void find_piece() {
  uint thread = gl_LocalInvocationIndex;
  uint sharers = 1u << p.sharer_bits;
  uint together = THREADS >> p.sharer_bits;
  sharer = CHANNELS_LAST ? thread / together : thread % sharers;
  uint share = (p.groups.first + group_index()) * together +
               (CHANNELS_LAST ? thread % together : thread / sharers);
  exists = share < p.shares;
  share = min(share, p.shares - 1);

  uint columns = p.problem.channels / OWN_CHANNELS;
  uint column = CHANNELS_LAST ? share % columns : share / count_pieces() % columns;
  piece = (CHANNELS_LAST ? share / columns : share) % count_pieces();
  batch = share / columns / count_pieces();
  first_channel = column * OWN_CHANNELS;
  uint place = piece * p.problem.piece_places;
  if (CHANNELS_LAST) {
    uint start = (batch * p.problem.places + place) * columns + column;
    first_vector = start + sharer * columns;
    vector_step = sharers * columns;
    end_vector = start + (places_of(piece) - 1) * columns + 1;
  } else {
    elements = uvec2((batch * columns + column) * p.problem.places + place, places_of(piece));
    first_vector = elements.x / ITEMS + sharer;
    vector_step = sharers;
    end_vector = ceil_div(elements.x + elements.y, ITEMS);
  }
}

// Past the end it is the last again, so that no load waits behind a branch.
uvec4 load_vector(Address base, uint vector) {
  return load_unit(at(base, min(vector, end_vector - 1), ITEMS * ITEM_BYTES), ITEMS * ITEM_BYTES);
}

float value_of(uvec4 vector, uint i) {
  return get_quad(vector, i / 4)[i % 4];
}

bool is_own(uint vector, uint i) {
  return CHANNELS_LAST || vector * ITEMS + i - elements.x < elements.y;
}

uint statistic_of(uint channel) {
  return has(OVER_BATCH) ? channel
                         : (batch * p.problem.channels + channel) / p.problem.group_channels;
}

// The mean, and the inverse of the deviation.
vec2 moments_of(uint channel) {
  uint type = has(RUNNING) ? p.problem.running_type : FLOAT32;
  float spread = load_float(type, p.spreads, statistic_of(channel));
  return vec2(load_float(type, p.means, statistic_of(channel)),
              has(RUNNING) ? inversesqrt(spread + p.problem.epsilon) : spread);
}
