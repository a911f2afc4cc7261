// From a packed weight to floating rows. A thread for each vector of them, which is one RUN or two.
#include "parameters.h"
#include "../common/floats.glsl"
#include "../common/row_items.glsl"

const bool FETCHES_WORDS = false;
#include "../formats/decoder.glsl"

PUSH_CONSTANTS(DequantizeParameters);

void main() {
  uint index = group_index() * THREADS + gl_LocalInvocationIndex;
  uint row = index / ceil_div(p.columns, VECTOR_ITEMS);
  uint vector = index - row * ceil_div(p.columns, VECTOR_ITEMS);
  if (row >= p.rows) return;
  Items items;
  FOR_QUADS(q) {
    uint column = min(vector * VECTOR_ITEMS + 4 * q / RUN * RUN, p.weight.columns - RUN);
    items[q] = decode(fetch_run(p.weight, row, column), q % (RUN / 4));
  }
  store_items(p.result + uint64_t(row) * p.columns * ITEM_BYTES, vector, p.columns, ALIGNED, items);
}
