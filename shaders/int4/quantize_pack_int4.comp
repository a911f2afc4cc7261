// From floating rows to the packed form. A thread for each group.
//
// It tries several codes for the group's extreme value. Each gives the others their codes, and
// those a least-squares scale. The scale with the least error is rounded, and the codes are chosen
// for it.
#include "../formats/formats.h"

BEGIN_FAMILY(int4);

BEGIN_CONSTANTS;
CONSTANT(3, bool, WHOLE_VECTORS, true);  // the floating rows are aligned, and end with a vector
END_CONSTANTS;

struct Parameters {
  Weight weight;
  Rows floats;
  uint rows;
  uint columns;
};
SHADER(quantize_pack_int4, Parameters);

END_FAMILY;

#ifndef __cplusplus
const uint FORMAT = INT4_GROUPS;
const uint RUN = 8;  // a word of codes
#include "../common/floats.glsl"
#include "../common/row_items.glsl"
#include "../common/rows.glsl"

const bool FETCHES_WORDS = false;
#include "../formats/decoder.glsl"

PUSH_CONSTANTS(Parameters);

const uint TRIES = 8;
const float EXTREME_CODES[TRIES] = float[](-8, -7.75, -8.25, -7.5, -8.5, -7, 7, 7.3);
// Below this, a scale would be denormal.
const float LEAST_EXTREME = 1e-35;

// Solves levels_of for the codes. The quarter puts each boundary halfway between two levels.
vec4 nearest_codes(vec4 levels) {
  vec4 magnitudes = sqrt(abs(levels) + (BEND * BEND / 4 - 0.25)) - BEND / 2;
  return clamp(roundEven(magnitudes) * sign(levels), -8, 7);
}

Address from;
uint first_word;

// The floats of one of the group's words, with zeros past the row's end.
mat2x4 load(uint word) {
  word += first_word;
  if (TYPE != FLOAT32) return load_items(TYPE, from, word, p.columns, WHOLE_VECTORS);
  return mat2x4(load_items(TYPE, from, 2 * word, p.columns, WHOLE_VECTORS)[0],
                load_items(TYPE, from, 2 * word + 1, p.columns, WHOLE_VECTORS)[0]);
}

// The first value of the largest magnitude. As bits, NaN is larger than any.
float find_extreme() {
  uint extreme = 0;
  for (uint word = 0; word < p.weight.group / RUN; ++word) {
    mat2x4 x = load(word);
    [[unroll]] for (uint i = 0; i < RUN; ++i) {
      uint bits = floatBitsToUint(x[i / 4][i % 4]);
      if (bits << 1 > extreme << 1) extreme = bits;
    }
  }
  return uintBitsToFloat(extreme);
}

// For the values times `shrink`, whose extreme is `extreme`.
float best_scale(float shrink, float extreme) {
  float products[TRIES];
  float squares[TRIES];
  [[unroll]] for (uint i = 0; i < TRIES; ++i)
    products[i] = squares[i] = 0;
  float inverse = 1 / extreme;
  for (uint word = 0; word < p.weight.group / RUN; ++word) {
    mat2x4 both = load(word) * shrink;
    [[dont_unroll]] for (uint quad = 0; quad < 2; ++quad) {
      vec4 x = quad == 0 ? both[0] : both[1];
      [[unroll]] for (uint i = 0; i < TRIES; ++i) {
        float level = levels_of(vec4(EXTREME_CODES[i]), 1).x;
        vec4 levels = levels_of(nearest_codes(x * (inverse * level)), 1);
        products[i] += dot(levels, x);
        squares[i] += dot(levels, levels);
      }
    }
  }
  float best = 0;
  float most_explained = 0;
  [[unroll]] for (uint i = 0; i < TRIES; ++i) {
    float scale = products[i] / squares[i];
    if (scale * products[i] > most_explained) {
      most_explained = scale * products[i];
      best = scale;
    }
  }
  return best;
}

float power_of_two(int exponent) {
  return uintBitsToFloat(uint(exponent + 127) << 23);
}

void main() {
  uint index = group_index() * THREADS + gl_LocalInvocationIndex;
  uint groups = p.weight.columns / p.weight.group;
  uint row = index / groups;
  uint column = (index - row * groups) * p.weight.group;
  if (row >= p.rows) return;
  from = row_address(p.floats, row);
  first_word = column / RUN;

  float extreme = find_extreme();
  bool finite = abs(extreme) <= FLOAT_MAX;
  bool blank = !finite || abs(extreme) < LEAST_EXTREME;
  // So that no square overflows or flushes.
  int exponent = clamp(int(floatBitsToUint(extreme) >> 23 & 0xFF) - 127, -126, 126);
  float shrink = power_of_two(-exponent);
  float shrunk_scale = rounded_for(BFLOAT16, best_scale(shrink, extreme * shrink));
  float scale = blank ? (finite ? 0 : FLOAT_NAN) : shrunk_scale * power_of_two(exponent);
  Short(int4_scale(p.weight, row, column)).value = uint16_t(floatBitsToUint(scale) >> 16);

  for (uint word = 0; word < p.weight.group / RUN; ++word) {
    mat2x4 x = load(word) * shrink;
    uvec4 nibbles = uvec4(0);
    [[unroll]] for (uint quad = 0; quad < 2; ++quad)
      nibbles |= uvec4(ivec4(nearest_codes(x[quad] / shrunk_scale)) & 15) << 16 * quad;
    uint bits = nibbles.x | nibbles.y << 4 | nibbles.z << 8 | nibbles.w << 12;
    Word(int4_codes(p.weight, row, column + RUN * word)).value = blank ? 0 : bits;
  }
}
#endif
