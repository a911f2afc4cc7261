// frame.glsl on integer dot products, for GGUF's UNSIGNED and CENTERED levels.
//
// A unit of `a` becomes 15-bit integers times a power of two, so an item is off by at most 2^-14 of
// the unit's largest. Each is a high and a low byte, and four weights take two instructions.
#include "inputs.glsl"
#include "outputs.glsl"
#include "float_sums.glsl"
#include "../common/scaling.glsl"
#include "../int8/dot.glsl"

const uint RUN_UNITS = RUN / UNIT;
const uint STAGED_LINE = TILE_K / RUN;
const uint BITS = LOW_BITS + HIGH_BITS;
// Narrow codes are multiplied as they are, and this times the sum of the integers is taken off.
const int CENTER = LEVELS == CENTERED && BITS < 8 ? 1 << BITS - 1 : 0;

shared uvec4 highs[TILE_M * UNITS];
shared uvec4 lows[TILE_M * UNITS];
// The power of two, and what the offsets or the center multiply.
shared uvec2 units[TILE_M * UNITS];

void start() {}

uint place_of(uint row, uint run, uint unit) {
  return (row * RUN_UNITS + unit) * STAGED_LINE + run;
}

void stage_unit(uint place, Unit x) {
  // At 1.5 * 2^23 a float's last place is 1. The 128 lets the low byte be a signed one.
  const float ROUNDER = 12582912.0 + 128;
  uvec4 sizes = uvec4(0);
  [[unroll]] for (uint q = 0; q < 4; ++q)
    sizes = max(sizes, floatBitsToUint(x[q]) << 1);
  uint largest = largest_of(sizes);
  float factor = factor_for(largest + 0x01000000u, 14);
  uvec4 high, low;
  [[unroll]] for (uint q = 0; q < 4; ++q) {
    uvec4 bits = floatBitsToUint(fma(x[q], vec4(factor), vec4(ROUNDER)));
    uvec2 pairs = bits.xy & 0xFFFFu | bits.zw << 16;
    high[q] = pairs.x >> 8 & 0x00FF00FFu | pairs.y & 0xFF00FF00u;
    low[q] = (pairs.x & 0x00FF00FFu | pairs.y << 8 & 0xFF00FF00u) ^ 0x80808080u;
  }
  int sum = add_dot(add_dot(0, high, ONES) << 8, low, ONES);
  float scale = largest >= 0xFF000000u ? FLOAT_NAN : inverse_of_power(factor);
  highs[place] = high;
  lows[place] = low;
  units[place] = uvec2(floatBitsToUint(scale),
                       LEVELS == UNSIGNED ? floatBitsToUint(scale * sum) : uint(-CENTER * sum));
}

void stage(uint start) {
  FOR_OWN_UNITS(start, stage_unit(place_of(row, unit / RUN_UNITS, unit % RUN_UNITS), x));
}

void multiply_unit(Run runs[4], uint run, uint unit) {
  uvec4 levels[4];
  [[unroll]] for (uint i = 0; i < 16; ++i) {
    uint quad = 4 * unit + i % 4;
    levels[i / 4][i % 4] =
        CENTER > 0 ? codes_of(runs[i / 4], quad) : level_bytes(runs[i / 4], quad);
  }
  mat2x4 terms = terms_of(runs, 4 * unit);
  [[unroll]] for (uint row = 0; row < TILE_M; ++row) {
    uint place = place_of(row, run, unit);
    uvec4 high = highs[place];
    uvec4 low = lows[place];
    uvec2 own_terms = units[place];
    ivec4 dots;
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      int first = (add_dot(0, high, levels[i]) << 8) + (CENTER > 0 ? int(own_terms.y) : 0);
      dots[i] = add_dot(first, low, levels[i]);
    }
    if (LEVELS == UNSIGNED) sums[row] += terms[1] * uintBitsToFloat(own_terms.y);
    sums[row] = fma(vec4(dots) * uintBitsToFloat(own_terms.x), terms[0], sums[row]);
  }
}

void multiply(Run runs[4], uint step) {
  [[unroll]] for (uint unit = 0; unit < RUN_UNITS; ++unit)
    multiply_unit(runs, step + thread % LANES, unit);
}

#include "frame.glsl"
