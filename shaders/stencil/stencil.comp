// Each element of y[batch, channel, place] gathers a box of its own channel of x. That is pooling,
// interpolation, padding, folding and depthwise convolution, and with other boxes their gradients.
//
// Along each of three axes, the host lists a Run of taps for each coordinate of y. A tap has an
// offset in x and a second number, and the axes' add up. A thread takes four channels of one place,
// and a large box has several threads. Axes are innermost first, and strides are in elements.
#include "../common/groups.h"

BEGIN_FAMILY(stencil);

const uint COPY = 0;     // the bits of a box's one element
const uint SUM = 1;      // each axis' second number chooses a Term
const uint LARGEST = 2;  // the winner's second number goes to `other`, which lies like y
const uint MATCHED = 3;  // the sum where `other`, at the second number, names y's place
const uint PAIRED = 4;   // the sum of products with `other` at the second number

BEGIN_CONSTANTS;
CONSTANT(3, uint, MODE, SUM);
CONSTANT(4, uint, BYTES, 4);  // of an element of y. A sum may be float32
CONSTANT(5, bool, BIASED, false);
END_CONSTANTS;

READ_ONLY IN_MEMORY(16, Run) {
  uint offset;
  uint second;
  uint count;
  uint unused;
};

READ_ONLY IN_MEMORY(8, Term) {
  uint offset;  // beyond the tap's own
  float weight;
};

struct Parameters {
  Address x;
  Address y;  // dense
  Address other;
  Address bias;
  Address runs;  // one axis after another
  Address terms;
  Groups groups;
  uint x_strides[2];  // of the batch and the channels
  uint other_strides[2];
  uint sizes[3];
  uint offset_steps[3];
  uint second_steps[3];
  uint sharer_bits;  // a byte for each axis
  uint channels;
  uint channels_last;
  uint boxes;
};
SHADER(stencil, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/floats.glsl"

PUSH_CONSTANTS(Parameters);

#define FOR_TAPS(tap, axis)                                             \
  [[dont_unroll]] for (uint tap = first_taps[axis]; tap < runs[axis].z; \
                       tap += 1u << sharer_bits[axis])

shared vec4 shared_values[MODE == COPY ? 1 : THREADS];
shared uvec4 shared_winners[MODE == LARGEST ? THREADS : 1];

uvec3 runs[3];
uvec4 x_starts;
uvec4 other_starts;
uint place;
vec4 values = vec4(MODE == LARGEST ? -FLOAT_INFINITY : 0);
uvec4 winners = uvec4(~0u);

struct Tap {
  uint offset;
  uint second;
  float weight;
};

Tap along(uint axis, uint index, Tap outer) {
  uint offset = outer.offset + runs[axis].x + index * p.offset_steps[axis];
  uint second = runs[axis].y + index * p.second_steps[axis];
  if (MODE != SUM) return Tap(offset, outer.second + second, 1);
  Term term = Term(at(p.terms, second, 8));
  return Tap(offset + term.offset, 0, outer.weight * term.weight);
}

// As in torch, the last NaN wins, or else the first of the largest.
void merge(vec4 more, uvec4 indices) {
  if (MODE != LARGEST) {
    values += more;
    return;
  }
  FOR(i, 4) {
    bool wins = isnan(more[i])
                    ? !isnan(values[i]) || indices[i] > winners[i]
                    : more[i] > values[i] || (more[i] == values[i] && indices[i] < winners[i]);
    values[i] = wins ? more[i] : values[i];
    winners[i] = wins ? indices[i] : winners[i];
  }
}

void take(Tap tap) {
  vec4 x;
  FOR(i, 4) {
    x[i] = load_float(TYPE, p.x, x_starts[i] + tap.offset);
    uint second = other_starts[i] + tap.second;
    if (MODE == SUM) x[i] *= tap.weight;
    if (MODE == PAIRED) x[i] *= load_float(TYPE, p.other, second);
    if (MODE == MATCHED) x[i] = Word(at(p.other, second, 8)).value == place ? x[i] : 0;
  }
  merge(x, uvec4(tap.second));
}

// The sharers of a box lie `apart` threads from each other.
void merge_sharers(uint sharer, uint sharers, uint apart) {
  uint thread = gl_LocalInvocationIndex;
  for (uint others = sharers / 2; others > 0; others /= 2) {
    shared_values[thread] = values;
    if (MODE == LARGEST) shared_winners[thread] = winners;
    barrier();
    uint partner = sharer < others ? thread + others * apart : thread;
    if (sharer < others)
      merge(shared_values[partner], shared_winners[MODE == LARGEST ? partner : 0]);
    barrier();
  }
}

uint split_off(inout uint rest, uint size) {
  uint outer = rest / size;
  uint digit = rest - outer * size;
  rest = outer;
  return digit;
}

void main() {
  if (group_index() >= p.groups.count) return;
  bool channels_last = p.channels_last != 0;
  uvec3 sharer_bits = uvec3(p.sharer_bits) >> uvec3(0, 8, 16) & 255u;
  uint bits = sharer_bits.x + sharer_bits.y + sharer_bits.z;
  uint together = THREADS >> bits;
  // Neighbouring threads read neighbouring elements, which are either channels or taps.
  uint thread = gl_LocalInvocationIndex;
  uint sharer = channels_last ? thread >> findMSB(together) : thread & (1u << bits) - 1;
  uint box = (p.groups.first + group_index()) * together +
             (channels_last ? thread & together - 1 : thread >> bits);

  uint rest = min(box, p.boxes - 1);
  uint quads = ceil_div(p.channels, 4);
  uint quad = channels_last ? split_off(rest, quads) : 0;
  uint places = 1;
  uint first_run = 0;
  place = 0;
  [[unroll]] for (uint axis = 0; axis < 3; ++axis) {
    uint coordinate = split_off(rest, p.sizes[axis]);
    Run run = Run(at(p.runs, first_run + coordinate, 16));
    runs[axis] = uvec3(run.offset, run.second, run.count);
    place += coordinate * places;
    places *= p.sizes[axis];
    first_run += p.sizes[axis];
  }
  if (!channels_last) quad = split_off(rest, quads);
  uvec4 channels = min(4 * quad + uvec4(0, 1, 2, 3), p.channels - 1);
  x_starts = rest * p.x_strides[0] + channels * p.x_strides[1];
  other_starts = rest * p.other_strides[0] + channels * p.other_strides[1];

  uvec4 copied[4];
  if (MODE == COPY) {
    FOR(i, 4)
    copied[i] = load_unit(at(p.x, x_starts[i] + runs[0].x + runs[1].x + runs[2].x, BYTES), BYTES);
  } else {
    uvec3 first_taps = uvec3(sharer) >> uvec3(0, sharer_bits.x, sharer_bits.x + sharer_bits.y) &
                       (uvec3(1) << sharer_bits) - 1;
    FOR_TAPS(k, 2) {
      Tap plane = along(2, k, Tap(0, 0, 1));
      FOR_TAPS(j, 1) {
        Tap row = along(1, j, plane);
        FOR_TAPS(i, 0) take(along(0, i, row));
      }
    }
    merge_sharers(sharer, 1u << bits, channels_last ? together : 1);
  }

  if (box >= p.boxes || sharer != 0) return;
  uvec4 targets = rest * places * p.channels +
                  (channels_last ? place * p.channels + channels : channels * places + place);
  FOR(i, 4) {
    if (4 * quad + i >= p.channels) continue;
    float value = BIASED ? values[i] + load_float(TYPE, p.bias, channels[i]) : values[i];
    uvec4 result = uvec4(BYTES == 4 ? floatBitsToUint(value) : pack_pair(vec2(value, 0)));
    store_unit(at(p.y, targets[i], BYTES), BYTES, MODE == COPY ? copied[i] : result);
    if (MODE == LARGEST) Long(at(p.other, targets[i], 8)).value = int64_t(int(winners[i]));
  }
}
#endif
