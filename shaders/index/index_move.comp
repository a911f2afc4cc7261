// Moves bits between `plain` and `indexed + index * step`, in either direction, or fills the
// latter. A thread moves one unit of up to 16 bytes.
#include "parameters.h"
#include "box.glsl"
PUSH_CONSTANTS(MoveParameters);

void main() {
  ivec4 place;
  if (!find_place(p.box, place)) return;
  int64_t index = checked_index(p.indexer, place);
  if (index < 0) return;
  Address indexed = locate(p.indexed, place) + uint64_t(index * p.indexer.step);
  Address plain = locate(p.plain, place);
  uvec4 bits = MOVE == FILL ? unpackUint2x32(p.fill).xyxy
                            : load_unit(MOVE == GATHER ? indexed : plain, p.unit_bytes);
  store_unit(MOVE == GATHER ? plain : indexed, p.unit_bytes, bits);
}
