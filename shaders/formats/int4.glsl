// PackedInt4: a code is a signed nibble c, the first of a byte in its low bits, and stands for
// c * (|c| + 12) times its group's bfloat16 scale. The levels are closer near zero, where most
// weights lie, and take two operations where a table would take a load.
const float BEND = 12;

// Exact, for a bfloat16 scale.
vec4 levels_of(vec4 codes, float scale) {
  return codes * fma(abs(codes), vec4(scale), vec4(BEND * scale));
}

Address int4_codes(Weight w, uint row, uint column) {
  return at(w.codes, row, w.columns / 2) + column / 2;
}

Address int4_scale(Weight w, uint row, uint column) {
  return at(at(w.terms[0], row, w.columns / w.group * 2), column / w.group, 2);
}

Run fetch_int4(Weight w, uint row, uint column) {
  uvec4 codes = load_unit(int4_codes(w, row, column), RUN / 2);
  uvec2 scale = fetch_term(int4_scale(w, row, column), 2);
  return Run(codes, uvec2(scale.x, 0), min(w.columns, 1), uvec2(0), 0, uvec2(scale.y, 0));
}

// Converting an integer is slow on some GPUs. So each nibble, with its sign bit flipped, stays
// where it is in a float whose last place of that nibble is worth 1.
vec4 int4_nibbles(Run run, uint quad) {
  const uvec4 MASKS = uvec4(0xF, 0xF0, 0xF00, 0xF000);
  const uvec4 ZEROS = uvec4(0x4B000008, 0x49000080, 0x47000800, 0x45008000);
  uvec4 nibbles = uvec4(run.codes[quad / 2] >> quad % 2 * 16) & MASKS;
  return uintBitsToFloat(nibbles ^ ZEROS * run.one) - uintBitsToFloat(ZEROS);
}

float int4_scale_of(Run run) {
  return uintBitsToFloat(run.terms.x << 16);
}

vec4 decode_int4(Run run, uint quad) {
  return levels_of(int4_nibbles(run, quad), int4_scale_of(run));
}
