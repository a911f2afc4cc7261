// Where a kernel that has made one token of each sequence also writes them into a cache.
#ifndef GPUOPS_SHADERS_SLOTS_H
#define GPUOPS_SHADERS_SLOTS_H
#include "../common/interface.h"

BEGIN_FAMILY(common);

struct Slots {
  Address cache;  // or 0
  Address positions;
  Address fault;
  uint64_t sequence_bytes;
  uint64_t slot_bytes;
  uint head_bytes;  // from one run of contiguous items to the next
  uint head_items;
  uint capacity;
  uint position_stride;
};

END_FAMILY;
#endif
