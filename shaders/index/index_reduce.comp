// Combines the source rows that have one key into that row of the target, in a fixed order and with
// one rounding. The keys are sorted, and the first entry of each run of equal ones does its work.
//
// A run may be very long, so earlier dispatches build a tree. Node n of level L holds the total of
// the entries from n * 2^(L * FAN_BITS) to the next node's, if they all have one key. Any run is
// then a few nodes of each level. A thread takes one unit of an entry's or a node's row.
#include "parameters.h"
#include "../scan/combine.glsl"
PUSH_CONSTANTS(ReduceParameters);

const uint ITEMS = 16 / TOTAL_BYTES;

uint unit;
uvec2 totals[ITEMS];

int64_t key_at(uint entry) {
  return load_index(p.sorted_keys, entry, 8);
}

Address unit_in(Matrix matrix, int64_t row) {
  return matrix.address + uint64_t(row) * matrix.row_stride +
         unit * p.unit_items * matrix.column_stride;
}

// The levels lie one after another, from level 1.
Address unit_of_node(uint level, uint node) {
  for (uint below = 1; below < level; ++below) node += p.entries >> below * FAN_BITS;
  return p.nodes + (uint64_t(node) * p.units + unit) * (p.unit_items * TOTAL_BYTES);
}

uvec4 load_items(uint type, Address address) {
  if (p.unit_items == 1) return load_unit(address, BYTES_OF(type));
  return load_unit(address, ITEMS * BYTES_OF(type));
}

void store_items(uint type, Address address, uvec4 vector) {
  if (p.unit_items == 1) {
    store_unit(address, BYTES_OF(type), vector);
  } else {
    store_unit(address, ITEMS * BYTES_OF(type), vector);
  }
}

void take_entries(uint entry, uint end) {
  while (entry < end) {
    uint aligned_bits = uint(findLSB(entry | 1u << findMSB(end - entry)));
    uint level = min(aligned_bits / FAN_BITS, p.levels);
    if (level == 0) {
      int64_t row = p.order != 0 ? load_index(p.order, entry, 8) : int64_t(entry);
      uvec4 vector = load_items(TYPE, unit_in(p.source, row));
      [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
        totals[i] = combine(totals[i], to_total(TYPE, item_of(TYPE, vector, i)));
      }
    } else {
      uvec4 vector = load_items(TOTAL_TYPE, unit_of_node(level, entry >> level * FAN_BITS));
      [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
        totals[i] = combine(totals[i], item_of(TOTAL_TYPE, vector, i));
      }
    }
    entry += 1u << level * FAN_BITS;
  }
}

// Doubling the step and then halving it costs a short run few loads.
uint end_of_run(uint first, int64_t key) {
  uint last = first;
  uint step = 1;
  for (; last + step < p.entries && key_at(last + step) == key; step *= 2) last += step;
  for (step /= 2; step > 0; step /= 2) {
    if (last + step < p.entries && key_at(last + step) == key) last += step;
  }
  return last + 1;
}

void update_target(int64_t key, uint count) {
  Address target = unit_in(p.target, key);
  uvec4 own = WITH_TARGET ? load_items(TYPE, target) : uvec4(0);
  uvec4 vector = uvec4(0);
  [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
    uvec2 total = totals[i];
    if (COMBINE == SUM) total = combine(PRODUCT, total, unpackUint2x32(p.scale));
    if (WITH_TARGET) total = combine(to_total(TYPE, item_of(TYPE, own, i)), total);
    if (AVERAGES) total = bits_of(FLOAT32, as_real(FLOAT32, total) / (count + uint(WITH_TARGET)));
    set_item(TYPE, vector, i, from_total(total));
  }
  store_items(TYPE, target, vector);
}

void main() {
  if (group_index() >= p.groups.count) return;
  uint thread = gl_LocalInvocationIndex;
  uint group = p.groups.first + group_index();
  uint row_groups = (p.units - 1 >> p.unit_bits) + 1;
  uint row = group / row_groups * (THREADS >> p.unit_bits) + (thread >> p.unit_bits);
  unit = (group % row_groups << p.unit_bits) + (thread & (1u << p.unit_bits) - 1);
  bool builds = p.builds_level != 0;
  uint span_bits = p.builds_level * FAN_BITS;
  if (unit >= p.units || row >= p.entries >> span_bits) return;

  uint first = row << span_bits;
  uint end = first + (1u << span_bits);
  int64_t key = key_at(first);
  if (key < 0 || (builds ? key_at(end - 1) != key : first > 0 && key_at(first - 1) == key)) return;
  if (!builds) end = end_of_run(first, key);

  [[unroll]] for (uint i = 0; i < ITEMS; ++i)
    totals[i] = identity();
  take_entries(first, end);
  if (!builds) {
    update_target(key, end - first);
    return;
  }
  uvec4 vector = uvec4(0);
  [[unroll]] for (uint i = 0; i < ITEMS; ++i)
    set_item(TOTAL_TYPE, vector, i, totals[i]);
  store_items(TOTAL_TYPE, unit_of_node(p.builds_level, row), vector);
}
