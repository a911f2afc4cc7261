// cache[b, position(b, s), h, :] = value[b, s, h, :], bit for bit, in any layouts.
//
// A thread moves the same unit of TOKENS consecutive tokens, so that its three divisions serve
// several loads in flight. Addresses and strides (in bytes) are multiples of UNIT_BYTES.
#version 460
#include "../common/base.glsl"
#include "../common/fault.glsl"

const uint IN_ORDER = 0;   // no positions: `cache` points at the first slot
const uint STARTS = 1;     // a position for each sequence
const uint PER_TOKEN = 2;  // a position for each token

layout(constant_id = 1) const uint UNIT_BYTES = 16;
layout(constant_id = 2) const uint TOKENS = 4;
layout(constant_id = 3) const uint POSITIONS = IN_ORDER;
layout(constant_id = 4) const uint INDEX_BYTES = 8;
layout(constant_id = 5) const bool RING = false;

struct Parameters {
  Address cache;
  Address value;
  Address positions;
  Address fault;
  uint64_t cache_strides[4];
  uint64_t value_strides[4];
  uint threads;
  uint tokens;  // of each sequence, in this dispatch
  uint heads;
  uint units;  // of each head
  uint capacity;
  uint position_stride;  // between sequences
  uint tokens_before;    // of each sequence, in other dispatches; modulo the capacity on a ring
  uint whole_length;     // of each sequence
};
PUSH_CONSTANTS(Parameters p);

const uint SKIP = 0xFFFFFFFFu;

// The first of `length` slots from a position, or SKIP.
uint slot_of(uint sequence, uint token, uint length) {
  Address row = p.positions + uint64_t(sequence) * p.position_stride * INDEX_BYTES;
  int64_t position = load_index(row, token, INDEX_BYTES);
  int64_t capacity = int64_t(p.capacity);
  if (position == -1) return SKIP;
  if (position >= 0 && position <= capacity - int64_t(length)) return uint(position);
  if (!RING) {
    raise_fault(p.fault, position, p.capacity);
    return SKIP;
  }
  // GLSL leaves % undefined for negative operands.
  if (position >= 0) return uint(uint64_t(position) % p.capacity);
  return p.capacity - 1 - uint(uint64_t(~position) % p.capacity);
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

  Address to = p.cache + sequence * p.cache_strides[0] + head * p.cache_strides[2] +
               unit * p.cache_strides[3];
  [[unroll]] for (uint i = 0; i < TOKENS; ++i) {
    if (slots[i] != SKIP) store_unit(to + slots[i] * p.cache_strides[1], UNIT_BYTES, bits[i]);
  }
}
