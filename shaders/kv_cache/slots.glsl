// Turns positions into a cache's slots.
#include "slots.h"
#include "../common/fault.glsl"
#include "../common/modulo.glsl"

const uint SKIP = 0xFFFFFFFFu;

// The first of `length` slots from a position, or SKIP.
uint slot_for(int64_t position, uint length, uint capacity, bool ring, Address fault) {
  if (position == -1) return SKIP;
  if (position >= 0 && position <= int64_t(capacity) - int64_t(length)) return uint(position);
  if (!ring) {
    raise_fault(fault, position, capacity);
    return SKIP;
  }
  uint rest = modulo(uint64_t(position >= 0 ? position : ~position), capacity);
  return position >= 0 ? rest : capacity - 1 - rest;
}

// Of a sequence's token, or 0. For `valid`, see load_optional.
Address slot_address(Slots slots, uint sequence, uint index_bytes, bool ring, Address valid) {
  Address index = at(slots.positions, sequence * slots.position_stride, index_bytes);
  int64_t position = load_index(slots.cache != 0 ? index : valid, 0, index_bytes);
  uint slot = slot_for(slots.cache != 0 ? position : -1, 1, slots.capacity, ring, slots.fault);
  return slot == SKIP ? 0 : slots.cache + sequence * slots.sequence_bytes + slot * slots.slot_bytes;
}
