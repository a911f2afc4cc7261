// From the packed form to floating rows. A thread for each word of codes.
#include "parameters.h"
#include "../formats/int4.glsl"

PUSH_CONSTANTS(ConvertParameters);

void main() {
  uint index = group_index() * THREADS + gl_LocalInvocationIndex;
  uint row = index / row_words(p.packed);
  uint word = index - row * row_words(p.packed);
  if (row >= p.packed.rows) return;
  uint bits = Word(word_address(p.packed, row, word)).value;
  float scale = load_scale(p.packed, row, word / p.packed.group_words);
  vec4 low = levels_of(codes_in(bits, 0, 1), scale);
  vec4 high = levels_of(codes_in(bits, 1, 1), scale);

  Address to = row_address(p.floats, row);
  store_items(to, word * (2 / VECTOR_QUADS), p.packed.columns, WHOLE_VECTORS, Items(low, high));
  if (TYPE == FLOAT32)
    store_items(to, 2 * word + 1, p.packed.columns, WHOLE_VECTORS, Items(high, high));
}
