// Reads a packed weight of the includer's FORMAT, in runs of RUN consecutive columns of one row.
//
// A run is 4 to 32 weights, starts at a multiple of that, and lies in one group. A format has two
// functions. One loads a run, and must not look at what it has loaded, or a product would wait for
// it. The other gives a quad of the run's values.
struct Run {
  uvec4 codes;
  uvec2 terms;
  // An instruction takes only one constant, so decoding is quicker with a 1 that looks like none.
  uint one;
  uvec2 high;       // more bits of the codes
  uint first_quad;  // among 32 columns
  uvec2 skews;      // see fetch_term
};

Run run_of(uvec4 codes, uvec2 terms, uint one) {
  return Run(codes, terms, one, uvec2(0), 0, uvec2(0));
}

// Of 1, 2 or 4 bytes. NVIDIA masks a narrow load at once, and so waits for it. With the includer's
// FETCHES_WORDS this gives the whole word and the term's place in it, and the run must be
// `settled`.
uvec2 fetch_term(Address address, uint bytes) {
  uint skew = FETCHES_WORDS && bytes < 4 ? uint(address) & 3u : 0;
  return uvec2(load_unit(address - skew, FETCHES_WORDS ? 4 : bytes).x, 8 * skew);
}

#include "int4.glsl"
#include "int8.glsl"
#include "planes.glsl"

Run fetch_run(Weight w, uint row, uint column) {
  if (LOW_BITS != 0) return fetch_planes(w, row, column);
  if (FORMAT == INT4_GROUPS) return fetch_int4(w, row, column);
  return fetch_int8(w, row, column);
}

Run settled(Run run, uint one) {
  if (!FETCHES_WORDS || FORMAT == FLOATS) return run;
  const uint FIRST_BYTES = LOW_BITS != 0 ? OWN_BYTES : FORMAT == INT4_GROUPS ? 2 : 4;
  if (FIRST_BYTES < 4) run.terms.x = run.terms.x >> run.skews.x & ~0u >> 32 - 8 * FIRST_BYTES;
  if (LOW_BITS != 0) run.terms.y = run.terms.y >> run.skews.y & ~0u >> 32 - 8 * PART_BYTES;
  run.one = one;
  return run;
}

vec4 decode(Run run, uint quad) {
  if (LOW_BITS != 0) return decode_planes(run, quad);
  if (FORMAT == INT4_GROUPS) return decode_int4(run, quad);
  if (FORMAT == INT8_TILES) return decode_int8(run, quad);
  return get_quad(run.codes, quad);
}
