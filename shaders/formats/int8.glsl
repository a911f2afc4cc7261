// PackedInt8: tiles of `band` rows and `group` columns. A code c stands for c times its row's
// float32 scale, plus its row's offset.
Run fetch_int8(Weight w, uint row, uint column) {
  uint band_row = row / w.band * w.band;
  uint group_column = column / w.group * w.group;
  Address tile = at(at(w.codes, band_row, w.columns), group_column, w.band);
  return run_of(load_unit(tile + ((row - band_row) * w.group + column - group_column), RUN),
                uvec2(Word(at(w.terms[0], row, 4)).value, Word(at(w.terms[1], row, 4)).value),
                min(w.columns, 1));
}

// The codes become floats as in int4.glsl.
vec4 decode_int8(Run run, uint quad) {
  const uvec4 ZEROS = uvec2(0x4B000080, 0x47008000).xyxy;
  uvec4 bytes = uvec4(run.codes[quad % 4]) >> uvec4(0, 0, 16, 16) & uvec2(0xFF, 0xFF00).xyxy;
  precise vec4 codes = uintBitsToFloat(bytes ^ ZEROS * run.one) - uintBitsToFloat(ZEROS);
  vec2 terms = uintBitsToFloat(run.terms);
#ifndef Element
  // A constant row comes back exactly, even if arithmetic would flush it. Matrices flush it anyway.
  if (run.terms.x == 0) return terms.yyyy;
#endif
  return codes * terms.x + terms.y;
}
