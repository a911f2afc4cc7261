// Looks for each value in its sequence: where it belongs, or whether it is there. A thread takes
// one value. Everything is contiguous.
#include "parameters.h"
#include "../common/values.glsl"
#include "order.glsl"
PUSH_CONSTANTS(SearchParameters);

void main() {
  uint i = (p.groups.first + group_index()) * THREADS + gl_LocalInvocationIndex;
  if (group_index() >= p.groups.count || i >= p.count) return;
  uvec2 value = load_item(TYPE, at(p.values, i, BYTES_OF(TYPE)));
  uint64_t key = packUint2x32(order_key(TYPE, value));
  Address sequence =
      p.sequences + uint64_t(i / p.values_per_sequence) * p.line_length * BYTES_OF(TYPE);
  bool wants_place = p.question < IS_IN_SORTED;

  bool found = false;
  uint low = 0;
  uint high = p.line_length;
  while (low < high) {
    uint middle = p.question == IS_IN_UNSORTED ? low : low + (high - low) / 2;
    uvec2 other = load_item(TYPE, at(sequence, middle, BYTES_OF(TYPE)));
    uint64_t other_key = packUint2x32(order_key(TYPE, other));
    found = found || other_key == key;
    // torch's search steps over a NaN in the sequence, whatever the value.
    bool passes = other_key < key || (p.question == FIRST_GREATER && other_key == key) ||
                  (wants_place && is_nan(TYPE, other));
    if (passes || p.question == IS_IN_UNSORTED) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  uint answer = wants_place ? low : uint(found && !is_nan(TYPE, value)) ^ p.invert;
  store_unit(at(p.result, i, RESULT_BYTES), RESULT_BYTES, uvec4(answer, 0, 0, 0));
}
