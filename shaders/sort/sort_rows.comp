// Sorts along the middle dimension of a contiguous [outer, length, inner], and may keep only the
// first elements of each row, which makes it top-k.
//
// A record is an element's position and key, so no two are equal and the sort is stable. The first
// step sorts tiles with a bitonic network in shared memory; short rows share a tile. Each later
// step merges WAYS runs: a thread finds its record's place by a binary search of the other runs.
// Both drop what can no longer be among the first. They are one kernel so that a longer row
// compiles nothing.
#include "parameters.h"
#include "../common/values.glsl"
#include "order.glsl"
PUSH_CONSTANTS(SortParameters);

// The position, and the low and high words of the key.
#define Record uvec3
const uint RECORD_BYTES = WIDE_KEYS ? 16 : 8;

shared uvec2 low_words[TILE];
shared uint high_words[WIDE_KEYS ? TILE : 1];

bool precedes(Record a, Record b) {
  return WIDE_KEYS && a.z != b.z ? a.z < b.z : packUint2x32(a.xy) < packUint2x32(b.xy);
}

uint64_t element_index(uint row, uint position, uint length) {
  if (p.inner == 1) return uint64_t(row) * length + position;
  return (uint64_t(row / p.inner) * length + position) * p.inner + row % p.inner;
}

uvec2 load_element(uint row, uint position) {
  return load_item(TYPE, p.source + element_index(row, position, p.line_length) * BYTES_OF(TYPE));
}

Address record_address(Runs runs, uint row, uint i) {
  return runs.records + (uint64_t(row) * runs.row_length + i) * RECORD_BYTES;
}

void emit(uint row, uint run, uint rank, Record record) {
  if (p.to.records != 0) {
    Address address = record_address(p.to, row, run * p.to.run_length + rank);
    store_unit(address, RECORD_BYTES, uvec4(record, 0));
    return;
  }
  uint64_t i = element_index(row, rank, p.to.row_length);
  Long(p.indices + i * 8).value = int64_t(record.x);
  store_item(TYPE, p.values + i * BYTES_OF(TYPE), load_element(row, record.x));
}

Record get(uint slot) {
  return Record(low_words[slot], WIDE_KEYS ? high_words[slot] : 0);
}

void put(uint slot, Record record) {
  low_words[slot] = record.xy;
  if (WIDE_KEYS) high_words[slot] = record.z;
}

void order_slots(uint first, uint second) {
  Record a = get(first);
  Record b = get(second);
  if (precedes(b, a)) {
    put(first, b);
    put(second, a);
  }
}

uint low_bits(uint x, uint bits) {
  return x & (1u << bits) - 1;
}

void sort_tile(uint group) {
  uint thread = gl_LocalInvocationIndex;
  uint tile = group % p.groups_per_row;
  uint first_row = group / p.groups_per_row * (TILE >> p.padded_bits);
  uint rows = min(TILE >> p.padded_bits, p.rows - first_row);
  uint slots = rows << p.padded_bits;
  for (uint slot = thread; slot < slots; slot += THREADS) {
    uint position = tile * TILE + low_bits(slot, p.padded_bits);
    Record record = Record(~0u);
    if (position < p.line_length) {
      uvec2 key = order_key(TYPE, load_element(first_row + (slot >> p.padded_bits), position));
      record = Record(position, p.descending != 0 ? ~key : key);
    }
    put(slot, record);
  }
  barrier();

  // Each round makes runs that span 2^bits slots, of which the first 2^live_bits matter.
  uint kept_bits = uint(findMSB(p.to.run_length - 1) + 1);
  for (uint bits = 1; bits <= p.padded_bits; ++bits) {
    uint half_bits = min(bits - 1, kept_bits);
    for (uint pair = thread; pair < slots >> bits << half_bits; pair += THREADS) {
      uint run = pair >> half_bits << bits;
      uint i = low_bits(pair, half_bits);
      order_slots(run + i, run + (1u << bits - 1) + (1u << half_bits) - 1 - i);
    }
    barrier();
    uint live_bits = min(bits, kept_bits);
    for (uint gap = 1u << half_bits >> 1; gap > 0; gap /= 2) {
      for (uint pair = thread; pair < slots >> bits << live_bits - 1; pair += THREADS) {
        uint i = low_bits(pair, live_bits - 1);
        uint slot = (pair >> live_bits - 1 << bits) + 2 * i - (i & gap - 1);
        order_slots(slot, slot + gap);
      }
      barrier();
    }
  }

  uint count = min(p.to.run_length, p.line_length - tile * TILE);
  for (uint i = thread; i < rows << kept_bits; i += THREADS) {
    uint row = i >> kept_bits;
    uint rank = low_bits(i, kept_bits);
    if (rank < count) emit(first_row + row, tile, rank, get((row << p.padded_bits) + rank));
  }
}

void merge_runs(uint group) {
  uint row = group / p.groups_per_row;
  uint i = group % p.groups_per_row * THREADS + gl_LocalInvocationIndex;
  if (i >= p.from.row_length) return;
  Address records = record_address(p.from, row, 0);
  Record record = load_unit(at(records, i, RECORD_BYTES), RECORD_BYTES).xyz;
  uint length = p.from.run_length;
  uint run = i / length;
  uint runs = ceil_div(p.from.row_length, length);

  uint rank = i - run * length;
  uint passed[WAYS - 1];
  uint ends[WAYS - 1];
  [[unroll]] for (uint way = 0; way < WAYS - 1; ++way) {
    uint other = run / WAYS * WAYS + (run + 1 + way) % WAYS;
    passed[way] = other < runs ? other * length : 0;
    ends[way] = other < runs ? min(passed[way] + length, p.from.row_length) : 0;
    rank -= passed[way];
  }
  // The searches go in step and have no branch, so that their loads overlap.
  for (uint step = 1u << findMSB(length); step > 0; step /= 2) {
    [[unroll]] for (uint way = 0; way < WAYS - 1; ++way) {
      uint probe = passed[way] + step <= ends[way] ? passed[way] + step - 1 : i;
      Record other = load_unit(at(records, probe, RECORD_BYTES), RECORD_BYTES).xyz;
      passed[way] += precedes(other, record) ? step : 0;
    }
  }
  [[unroll]] for (uint way = 0; way < WAYS - 1; ++way)
    rank += passed[way];
  if (rank < p.to.run_length) emit(row, run / WAYS, rank, record);
}

void main() {
  if (group_index() >= p.groups.count) return;
  if (p.from.records == 0) {
    sort_tile(p.groups.first + group_index());
  } else {
    merge_runs(p.groups.first + group_index());
  }
}
