// Inclusive scans along the middle dimension of a contiguous [outer, length, inner].
//
// A workgroup is [slabs, lanes, columns] threads over those three dimensions, and scans one tile of
// `lanes * ITEMS` elements of each of its lines. Longer lines take three steps: the total of each
// tile, a scan of those totals by this same kernel, and the tiles again with the totals before
// them. The step is no constant, so that a longer line compiles nothing.
#include "../common/groups.h"
#include "combine.h"

BEGIN_FAMILY(scan);

const uint ITEMS = 8;

// What a dispatch writes.
const uint TILE_TOTALS = 0;  // [outer, tiles, inner]
const uint PREFIXES = 1;
const uint POSITIONS = 2;  // of the elements that COUNTS counts, as int64; there is one line

BEGIN_CONSTANTS;
CONSTANT(3, uint, SOURCE_TYPE, FLOAT32);
CONSTANT(4, uint, COMBINE, 0);
CONSTANT(5, bool, COUNTS, false);  // an element stands for 1, or 0 if it is zero
END_CONSTANTS;

struct Parameters {
  Address source;
  Address result;
  Address scanned_totals;
  uint64_t line_length;
  Groups groups;
  uint outer;
  uint inner;
  uint tiles;
  uint column_groups;
  uint lane_bits;
  uint column_bits;
  uint writes;
  uint of_totals;  // the elements are themselves totals of tiles
};
SHADER(scan, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "combine.glsl"
#include "../sort/order.glsl"
PUSH_CONSTANTS(Parameters);

// A word of padding after each 32 keeps threads that are ITEMS apart in different banks.
const uint SLOTS = THREADS * ITEMS + THREADS * ITEMS / 32;
shared uint low_words[SLOTS];
shared uint high_words[IS_REAL(TYPE) ? 1 : SLOTS];
shared uvec2 lane_totals[THREADS];

void put(uint slot, uvec2 total) {
  low_words[slot + slot / 32] = total.x;
  if (!IS_REAL(TYPE)) high_words[slot + slot / 32] = total.y;
}

uvec2 get(uint slot) {
  return uvec2(low_words[slot + slot / 32], IS_REAL(TYPE) ? 0 : high_words[slot + slot / 32]);
}

uvec2 load_element(uint64_t i) {
  if (p.of_totals != 0) return load_item(TOTAL_TYPE, p.source + i * TOTAL_BYTES);
  uvec2 bits = load_item(SOURCE_TYPE, p.source + i * BYTES_OF(SOURCE_TYPE));
  return COUNTS ? uvec2(is_nonzero(SOURCE_TYPE, bits), 0) : to_total(SOURCE_TYPE, bits);
}

void store_element(uint64_t i, uvec2 total) {
  if (p.of_totals != 0) {
    store_item(TOTAL_TYPE, p.result + i * TOTAL_BYTES, total);
  } else {
    store_item(TYPE, p.result + i * BYTES_OF(TYPE), from_total(total));
  }
}

void main() {
  if (group_index() >= p.groups.count) return;
  uint thread = gl_LocalInvocationIndex;
  uint columns = 1u << p.column_bits;
  uint lanes = 1u << p.lane_bits;
  uint lane = thread >> p.column_bits & lanes - 1;
  uint slab = thread >> p.column_bits + p.lane_bits;

  uint group = p.groups.first + group_index();
  uint column = group % p.column_groups * columns + (thread & columns - 1);
  group /= p.column_groups;
  uint tile = group % p.tiles;
  uint outer = group / p.tiles * (THREADS >> p.column_bits + p.lane_bits) + slab;
  bool live = outer < p.outer && column < p.inner;
  uint64_t first = uint64_t(tile) * (lanes * ITEMS);
  uint count = live ? uint(min(p.line_length - first, uint64_t(lanes * ITEMS))) : 0;
  uint64_t start = (outer * p.line_length + first) * p.inner + column;
  uint64_t total_index = (uint64_t(outer) * p.tiles + tile) * p.inner + column;
  uint first_slot = slab * lanes * ITEMS * columns + (thread & columns - 1);

  // Neighbouring threads load neighbouring elements, and then each takes ITEMS in a row.
  uvec2 items[ITEMS];
  [[unroll]] for (uint j = 0; j < ITEMS; ++j) {
    uint i = j * lanes + lane;
    items[j] = i < count ? load_element(start + uint64_t(i) * p.inner) : identity();
  }
  [[unroll]] for (uint j = 0; j < ITEMS; ++j) {
    put(first_slot + (j * lanes + lane) * columns, items[j]);
  }
  barrier();
  uvec2 total = identity();
  [[unroll]] for (uint j = 0; j < ITEMS; ++j) {
    total = combine(total, get(first_slot + (lane * ITEMS + j) * columns));
    items[j] = total;
  }

  lane_totals[thread] = total;
  barrier();
  for (uint gap = 1; gap < lanes; gap *= 2) {
    if (lane >= gap) total = combine(lane_totals[thread - gap * columns], total);
    barrier();
    lane_totals[thread] = total;
    barrier();
  }
  if (p.writes == TILE_TOTALS) {
    if (live && lane == lanes - 1) {
      store_item(TOTAL_TYPE, p.result + total_index * TOTAL_BYTES, total);
    }
    return;
  }

  uvec2 before = lane > 0 ? lane_totals[thread - columns] : identity();
  if (live && tile > 0) {
    Address earlier_tiles = p.scanned_totals + (total_index - p.inner) * TOTAL_BYTES;
    before = combine(load_item(TOTAL_TYPE, earlier_tiles), before);
  }
  if (COUNTS && p.writes == POSITIONS) {
    uint found = 0;
    [[unroll]] for (uint j = 0; j < ITEMS; ++j) {
      if (items[j].x != found) {
        Long(p.result + (packUint2x32(before) + found) * 8).value =
            int64_t(first + (lane * ITEMS + j));
      }
      found = items[j].x;
    }
    return;
  }

  [[unroll]] for (uint j = 0; j < ITEMS; ++j) {
    put(first_slot + (lane * ITEMS + j) * columns, combine(before, items[j]));
  }
  barrier();
  [[unroll]] for (uint j = 0; j < ITEMS; ++j) {
    uint i = j * lanes + lane;
    if (i < count) store_element(start + uint64_t(i) * p.inner, get(first_slot + i * columns));
  }
}
#endif
