// key = base + index * step, or -1 for an index that is skipped. A key numbers a place in the
// indexed tensor. Several index tensors add up to one key, a dispatch for each.
#include "parameters.h"
#include "box.glsl"
PUSH_CONSTANTS(KeyParameters);

void main() {
  ivec4 place;
  if (!find_place(p.box, place)) return;
  Long key = Long(locate(p.keys, place));
  int64_t base = ADDS_TO_KEYS ? key.value : int64_t(locate(p.base, place));
  int64_t index = checked_index(p.indexer, place);
  bool skipped = base < 0 || index < 0 || index == p.ignored;
  key.value = skipped ? -1 : base + index * p.indexer.step;
}
