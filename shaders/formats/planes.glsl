// The formats whose codes lie in planes of bits. formats.h says what varies among them.
//
// A row is its low plane, then its high plane, padded to a vector. A word of a plane holds whole
// quads: each byte has one element of each, the first quad's in its lowest bits. A row's terms are
// a record for each block.
const uint LOW_BITS = FORMAT >> LOW_SHIFT & 15u;
const uint HIGH_BITS = FORMAT >> HIGH_SHIFT & 15u;
const uint LEVELS = FORMAT >> LEVELS_SHIFT & 15u;
const uint TERMS = FORMAT >> TERMS_SHIFT & 15u;

uvec4 fetch_plane(Address plane, uint column, uint bits) {
  if (bits == 0) return uvec4(0);
  return load_unit(at(plane, column / (32 / max(bits, 1)), 4), max(RUN * bits / 8, 4));
}

// The block's own terms, and then those of the 32 columns at hand.
const uint OWN_BYTES = TERMS == EXPONENT ? 1 : TERMS == HALVES || TERMS >= NIBBLE_PAIRS ? 4 : 2;
const uint PART_BYTES = TERMS == BYTE_FOR_32 ? 1 : 2;

uvec4 fetch_terms(Weight w, uint row, uint column) {
  if (TERMS == FLOAT)
    return uvec4(Word(at(at(w.terms[0], row, w.columns / w.group * 4), column / w.group, 4)).value,
                 0, 0, 0);
  const uint BLOCK = BLOCK_COLUMNS(TERMS);
  Address record = at(at(w.terms[0], row, w.columns / BLOCK * RECORD_BYTES(TERMS)), column / BLOCK,
                      RECORD_BYTES(TERMS));
  uvec2 part = BLOCK > 32
                   ? fetch_term(at(record + OWN_BYTES, column % BLOCK / 32, PART_BYTES), PART_BYTES)
                   : uvec2(0);
  return uvec4(fetch_term(record, OWN_BYTES), part);
}

Run fetch_planes(Weight w, uint row, uint column) {
  Address low = at(w.codes, row, ceil_div(w.columns / 8 * (LOW_BITS + HIGH_BITS), 16) * 16);
  uvec4 codes = fetch_plane(low, column, LOW_BITS);
  uvec4 terms = fetch_terms(w, row, column);
  return Run(codes, terms.xz, min(w.columns, 1),
             fetch_plane(low + w.columns / 8 * LOW_BITS, column, HIGH_BITS).xy,
             RUN < 32 ? column / 4 % 8 : 0, terms.yw);
}

// A quad's fields of a plane, in the low bits of four bytes.
uint quad_in_plane(uvec4 words, uint first_quad, uint quad, uint bits) {
  uint quads = 8 / max(bits, 1);
  uint place = (RUN * bits >= 32 ? quad : first_quad + quad) % quads;
  return words[quad / quads % 4] >> place * bits & ((1u << bits) - 1) * 0x01010101u;
}

// The scale and the offset. Both products are exact.
vec2 terms_of(Run run, uint quad) {
  if (TERMS == FLOAT)
    return vec2(uintBitsToFloat(run.terms.x & (LEVELS == OWN_ZERO ? ~255u : ~0u)), 0);
  if (TERMS == EXPONENT) return vec2(uintBitsToFloat(max(run.terms.x, 2) - 1 << 23), 0);
  vec2 own = unpack_halves(run.terms.x);
  uint part = run.terms.y;
  if (TERMS == BYTE_FOR_16 || TERMS == NIBBLE_PAIRS) part >>= (run.first_quad + quad & 4u) * 2;
  if (TERMS == NIBBLE_PAIRS) return own * vec2(part & 15u, -float(part >> 4 & 15u));
  if (TERMS == BYTE_PAIRS) return own * vec2(part & 255u, -float(part >> 8));
  if (TERMS == HALVES) return own;
  return vec2(TERMS == HALF ? own.x : own.x * bitfieldExtract(int(part), 0, 8), 0);
}

// The bytes become floats as in int4.glsl.
vec4 floats_of(uint bytes, uint one, float zero) {
  const uvec4 ZEROS = uvec2(0x4B000000, 0x47000000).xyxy;
  uvec4 spread = uvec4(bytes) >> uvec4(0, 0, 16, 16) & uvec2(0xFF, 0xFF00).xyxy;
  precise vec4 floats = uintBitsToFloat(spread | ZEROS * one) - (uintBitsToFloat(ZEROS) + zero);
  return floats;
}

const float IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                              1,    13,   25,  38,  53,  69,  89,  113};
const float NORMAL_LEVELS[16] = {-1.0,
                                 -0.6961928009986877,
                                 -0.5250730514526367,
                                 -0.39491748809814453,
                                 -0.28444138169288635,
                                 -0.18477343022823334,
                                 -0.09105003625154495,
                                 0.0,
                                 0.07958029955625534,
                                 0.16093020141124725,
                                 0.24611230194568634,
                                 0.33791524171829224,
                                 0.44070982933044434,
                                 0.5626170039176941,
                                 0.7229568362236023,
                                 1.0};

// The signs are the highest bits of four bytes.
vec4 with_signs(vec4 sizes, uint signs) {
  return uintBitsToFloat(floatBitsToUint(sizes) |
                         uvec4(signs) << uvec4(24, 16, 8, 0) & 0x80000000u);
}

// The scale of an EXPONENT is at least 2^-126, so the levels carry this.
float rest_of_exponent(Run run) {
  return uintBitsToFloat(min(run.terms.x, 2) + 125 << 23);
}

// 0, 1, 2, 3, 4, 6, 8 and 12.
vec4 float4_levels(Run run, uint codes) {
  vec4 m = floats_of(codes & 0x07070707u, run.one, 0);
  precise vec4 sizes = max(m, max(2 * m - 4, 4 * m - 16)) * rest_of_exponent(run);
  return with_signs(sizes, codes << 4);
}

// Below 2^-6, the steps are twice what the exponent says.
vec4 float8_levels(uint codes) {
  uvec4 bits = uvec4(codes) >> uvec4(0, 8, 16, 24) & 0x7Fu;
  vec4 x = uintBitsToFloat((bits << 20) + (120u << 23));
  return with_signs(mix(min(x, 2 * x - 1.0 / 64), vec4(FLOAT_NAN), equal(bits, uvec4(0x7F))),
                    codes);
}

vec4 plane_levels(Run run, uint codes) {
  if (LEVELS == FLOAT4) return float4_levels(run, codes);
  if (LEVELS == FLOAT8) return float8_levels(codes);
  if (LEVELS == OWN_ZERO) return floats_of(codes, run.one, run.terms.x & 255u);
  uvec4 i = uvec4(codes) >> uvec4(0, 8, 16, 24) & 15u;
  if (LEVELS == IQ4)
    return vec4(IQ4_LEVELS[i.x], IQ4_LEVELS[i.y], IQ4_LEVELS[i.z], IQ4_LEVELS[i.w]);
  if (LEVELS == NORMAL4)
    return vec4(NORMAL_LEVELS[i.x], NORMAL_LEVELS[i.y], NORMAL_LEVELS[i.z], NORMAL_LEVELS[i.w]);
  return floats_of(codes, run.one, LEVELS == CENTERED ? 1u << LOW_BITS + HIGH_BITS - 1 : 0);
}

// These levels are quicker to look up in shared memory, without the rest of an exponent.
const bool HAS_TABLE = LEVELS == IQ4 || LEVELS == FLOAT4 || LEVELS == NORMAL4;

float level_in_table(uint code) {
  return plane_levels(run_of(uvec4(0), uvec2(2, 0), 1), code).x;
}

uint codes_of(Run run, uint quad) {
  return quad_in_plane(run.codes, run.first_quad, quad, LOW_BITS) |
         quad_in_plane(run.high.xyxy, run.first_quad, quad, HIGH_BITS) << LOW_BITS;
}

// The levels as signed bytes, where they are UNSIGNED, CENTERED or IQ4.
uint level_bytes(Run run, uint quad) {
  uint codes = codes_of(run, quad);
  if (LEVELS == UNSIGNED) return codes;
  if (LEVELS == CENTERED)
    return codes + (128 - (1u << LOW_BITS + HIGH_BITS - 1)) * 0x01010101u ^ 0x80808080u;
  uvec4 bytes = (uvec4(ivec4(plane_levels(run, codes))) & 255u) << uvec4(0, 8, 16, 24);
  return bytes.x | bytes.y | bytes.z | bytes.w;
}

vec4 decode_planes(Run run, uint quad) {
  uint codes = codes_of(run, quad);
  vec2 terms = terms_of(run, quad);
  precise vec4 scaled = plane_levels(run, codes) * terms.x;
  return LEVELS == UNSIGNED ? fma(plane_levels(run, codes), terms.xxxx, terms.yyyy) : scaled;
}
