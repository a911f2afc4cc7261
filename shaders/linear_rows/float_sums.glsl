// For the arithmetics that sum in float32.
#define Sum float
#define Sums vec4
const uint SUM_ROWS = TILE_M;

Sums sums[SUM_ROWS];

uvec2 place_of_run(uint i) {
  return uvec2(i, thread % LANES);
}

vec2 results_of(Sums totals, Sums last_totals) {
  return fma(vec2(p.alpha), totals.xy + own.adapted, own.addends);
}

// The scales of four runs at a quad, and their offsets.
mat2x4 terms_of(Run runs[4], uint quad) {
  mat4x2 terms;
  [[unroll]] for (uint i = 0; i < 4; ++i)
    terms[i] = FORMAT == INT4_GROUPS ? vec2(int4_scale_of(runs[i]), 0) : terms_of(runs[i], quad);
  return transpose(terms);
}
