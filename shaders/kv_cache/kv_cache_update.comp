// cache[b, position(b, s), h, :] = value[b, s, h, :], bit for bit, in any layouts.
//
// A thread moves the same unit of TOKENS consecutive tokens, so that its three divisions serve
// several loads in flight. Addresses and strides (in bytes) are multiples of UNIT_BYTES.
#include "parameters.h"
#include "slots.glsl"

PUSH_CONSTANTS(Parameters);

uint slot_of(uint sequence, uint token, uint length) {
  Address row = PAGE == 0 ? p.positions : PagedPositions(p.positions).starts;
  row += uint64_t(sequence) * p.position_stride * INDEX_BYTES;
  return slot_for(load_index(row, token, INDEX_BYTES), length, p.capacity, RING, p.fault);
}

void store_in_block(Address to, uint sequence, uint slot, uvec4 bits) {
  BlockTable table = PagedPositions(p.positions).table;
  uint block = block_of(table, sequence, slot / max(PAGE, 1));
  to += block * p.cache_strides[0] + slot % max(PAGE, 1) * p.cache_strides[1];
  if (check_block(table, block)) store_unit(to, UNIT_BYTES, bits);
}

void main() {
  uint thread = group_index() * THREADS + gl_LocalInvocationIndex;
  if (thread >= p.threads) return;
  uint head_index = thread / p.units;
  uint unit = thread - head_index * p.units;
  uint bundle = head_index / p.heads;
  uint head = head_index - bundle * p.heads;
  uint bundles = ceil_div(p.tokens, TOKENS);
  uint sequence = bundle / bundles;
  uint first = (bundle - sequence * bundles) * TOKENS;

  Address from = p.value + sequence * p.value_strides[0] + first * p.value_strides[1] +
                 head * p.value_strides[2] + unit * p.value_strides[3];
  uvec4 bits[TOKENS];
  [[unroll]] for (uint i = 0; i < TOKENS; ++i) {
    if (first + i < p.tokens) bits[i] = load_unit(from + i * p.value_strides[1], UNIT_BYTES);
  }

  uint start = POSITIONS == STARTS ? slot_of(sequence, 0, RING ? 1 : p.whole_length) : 0;
  if (start == SKIP) return;
  start += p.tokens_before;
  if (RING && start >= p.capacity) start -= p.capacity;
  uint slots[TOKENS];
  [[unroll]] for (uint i = 0; i < TOKENS; ++i) {
    uint token = first + i;
    uint slot = start + token;
    if (RING && slot >= p.capacity) slot -= p.capacity;
    slots[i] = token >= p.tokens        ? SKIP
               : POSITIONS == PER_TOKEN ? slot_of(sequence, token, 1)
                                        : slot;
  }

  Address to = p.cache + (PAGE == 0 ? sequence : 0) * p.cache_strides[0] +
               head * p.cache_strides[2] + unit * p.cache_strides[3];
  [[unroll]] for (uint i = 0; i < TOKENS; ++i) {
    if (PAGE == 0) {
      if (slots[i] != SKIP) store_unit(to + slots[i] * p.cache_strides[1], UNIT_BYTES, bits[i]);
    } else if (slots[i] != SKIP) {
      store_in_block(to, sequence, slots[i], bits[i]);
    }
  }
}
