// A tensor of heads, as attention and the delta rule take it. See csrc/ops/head_binder.h.
#ifndef GPUOPS_SHADERS_HEADS_H
#define GPUOPS_SHADERS_HEADS_H
#include "interface.h"

BEGIN_FAMILY(common);

// [sequence, head, row, item], with strides in bytes that are 0 where it is broadcast. Except in a
// mask, a cache or a gate, a row is whole aligned vectors, with zeros past the head's size, and the
// stride of the rows is below 2^32.
struct Heads {
  Address address;
  uint64_t sequence;
  uint64_t head;
  uint64_t row;
  uint64_t item;
};

END_FAMILY;

#ifndef __cplusplus
Address row_of(Heads heads, uint sequence, uint head, uint row) {
  return heads.address + sequence * heads.sequence + head * heads.head + row * heads.row;
}
#endif
#endif
