// The packed form. A code is a signed nibble c, the first of a word in its lowest bits, and stands
// for c * (|c| + 12) times its group's bfloat16 scale. The levels are closer near zero, where most
// weights lie, and take two operations where a table would take a load.
#include "../common/floats.glsl"
#include "../common/row_items.glsl"
#include "../common/rows.glsl"

const float BEND = 12;

// Exact, for a bfloat16 scale.
vec4 levels_of(vec4 codes, float scale) {
  return codes * fma(abs(codes), vec4(scale), vec4(BEND * scale));
}

// Converting an integer is slow on some GPUs. So each nibble, with its sign bit flipped, stays
// where it is in a float whose last place of that nibble is worth 1. An instruction takes only one
// constant, so it is quicker if the compiler cannot tell that `one` is 1.
vec4 codes_in(uint word, uint quad, uint one) {
  const uvec4 MASKS = uvec4(0xF, 0xF0, 0xF00, 0xF000);
  const uvec4 ZEROS = uvec4(0x4B000008, 0x49000080, 0x47000800, 0x45008000);
  return uintBitsToFloat(uvec4(word >> 16 * quad) & MASKS ^ ZEROS * one) - uintBitsToFloat(ZEROS);
}

uint row_words(Packed packed) {
  return packed.groups * packed.group_words;
}

Address word_address(Packed packed, uint row, uint word) {
  return at(at(packed.codes, row, 4 * row_words(packed)), word, 4);
}

Address scale_address(Packed packed, uint row, uint group) {
  return at(at(packed.scales, row, 2 * packed.groups), group, 2);
}

float load_scale(Packed packed, uint row, uint group) {
  return load_float(BFLOAT16, scale_address(packed, row, group), 0);
}

// The floats that go with a word of codes, with zeros past the row's end.
mat2x4 load_word_of_floats(Address row, uint word, uint columns) {
  if (TYPE != FLOAT32) return load_items(TYPE, row, word, columns, WHOLE_VECTORS);
  return mat2x4(load_items(TYPE, row, 2 * word, columns, WHOLE_VECTORS)[0],
                load_items(TYPE, row, 2 * word + 1, columns, WHOLE_VECTORS)[0]);
}
