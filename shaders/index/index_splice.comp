// result = side < 0 ? first : second, where `side` is linear in the place and an operand at address
// 0 stands for zeros. That joins two tensors, or keeps a triangle of one. A thread moves one unit
// of up to 16 bytes.
#include "parameters.h"
#include "box.glsl"
PUSH_CONSTANTS(SpliceParameters);

void main() {
  ivec4 place;
  if (!find_place(p.box, place)) return;
  Address from;
  if (int64_t(locate(p.side, place)) < 0) {
    from = locate(p.first, place);
  } else {
    from = locate(p.second, place);
  }
  uvec4 bits = from != 0 ? load_unit(from, p.unit_bytes) : uvec4(0);
  store_unit(locate(p.result, place), p.unit_bytes, bits);
}
