// frame.glsl in float32, for any weight. Where a format has levels, a scale multiplies the sum of
// a unit's products, and not each of its weights.
#include "inputs.glsl"
#include "outputs.glsl"
#include "float_sums.glsl"

const uint RUN_QUADS = RUN / 4;
const uint SPAN_QUADS = RUN_QUADS < 4 ? RUN_QUADS : 4;
// Neighbouring threads read neighbouring quads, and the padding spreads a unit over the banks.
const uint STAGED_LINE = TILE_K / RUN + 1;
const bool HAS_LEVELS = LOW_BITS != 0 || FORMAT == INT4_GROUPS;
const bool HAS_OFFSETS = LOW_BITS != 0 && LEVELS == UNSIGNED;

shared vec4 staged[TILE_M * RUN_QUADS * STAGED_LINE];
shared float unit_sums[HAS_OFFSETS ? TILE_M * UNITS : 1];
// Threads that ask for different constants would take turns.
shared float table[16];

void start() {
  if (HAS_TABLE && thread < 16) table[thread] = level_in_table(thread);
}

void stage_unit(uint row, uint unit, Unit x) {
  [[unroll]] for (uint q = 0; q < 4; ++q) {
    uint quad = 4 * unit + q;
    staged[(row * RUN_QUADS + quad % RUN_QUADS) * STAGED_LINE + quad / RUN_QUADS] = x[q];
  }
  if (HAS_OFFSETS) unit_sums[row * UNITS + unit] = sum_of(x[0] + x[1] + x[2] + x[3]);
}

void stage(uint start) {
  FOR_OWN_UNITS(start, stage_unit(row, unit, x));
}

vec4 factors_of(Run run, uint quad) {
  if (!HAS_LEVELS) return decode(run, quad);
  if (FORMAT == INT4_GROUPS) {
    vec4 codes = int4_nibbles(run, quad);
    return TILE_M == 1 ? codes : codes * (abs(codes) + BEND);
  }
  if (!HAS_TABLE) return plane_levels(run, codes_of(run, quad));
  uvec4 i = uvec4(codes_of(run, quad)) >> uvec4(0, 8, 16, 24) & 15u;
  return vec4(table[i.x], table[i.y], table[i.z], table[i.w]);
}

float add_products(float sum, vec4 factors, vec4 x) {
  // For one row, bending `x` is an operation fewer than bending the codes.
  if (FORMAT == INT4_GROUPS && TILE_M == 1) x = fma(abs(factors), x, BEND * x);
  [[unroll]] for (uint i = 0; i < 4; ++i)
    sum = fma(factors[i], x[i], sum);
  return sum;
}

void multiply_span(Run runs[4], uint run, uint first) {
  vec4 spans[TILE_M];
  [[unroll]] for (uint row = 0; row < TILE_M; ++row)
    spans[row] = HAS_LEVELS ? vec4(0) : sums[row];
  [[unroll]] for (uint own_quad = 0; own_quad < SPAN_QUADS; ++own_quad) {
    uint quad = first + own_quad;
    mat4 factors;
    [[unroll]] for (uint i = 0; i < 4; ++i)
      factors[i] = factors_of(runs[i], quad);
    [[unroll]] for (uint row = 0; row < TILE_M; ++row) {
      vec4 x = staged[(row * RUN_QUADS + quad) * STAGED_LINE + run];
      [[unroll]] for (uint i = 0; i < 4; ++i)
        spans[row][i] = add_products(spans[row][i], factors[i], x);
    }
  }
  mat2x4 terms = terms_of(runs, first);
  [[unroll]] for (uint row = 0; row < TILE_M; ++row) {
    [[unroll]] for (uint i = 0; LEVELS == FLOAT4 && i < 4; ++i)
      spans[row][i] *= rest_of_exponent(runs[i]);
    if (HAS_OFFSETS) sums[row] += terms[1] * unit_sums[row * UNITS + (run * RUN_QUADS + first) / 4];
    sums[row] = HAS_LEVELS ? fma(spans[row], terms[0], sums[row]) : spans[row];
  }
}

void multiply(Run runs[4], uint step) {
  [[unroll]] for (uint first = 0; first < RUN_QUADS; first += SPAN_QUADS)
    multiply_span(runs, step + thread % LANES, first);
}

#include "frame.glsl"
