// One dispatch over many tensors, whose addresses are in a table.
//
// Each workgroup takes THREAD_VECTORS vectors a thread of one entry, from the slots that READS and
// WRITES name. It moves single elements where a tensor is not aligned, and after the last vector.
// The includer declares `p`, with a `table`, and defines `update`.
#include "../common/floats.glsl"

const uint GROUP_ITEMS = THREADS * THREAD_VECTORS * VECTOR_ITEMS;

// Turns the slots that were read into those to write. Each is a vector, or else one element
// followed by finite values that do not count.
void update(inout uvec4 bits[SLOTS], bool vector);

uint own_group() {
  return p.table.first_group + group_index();
}

Entry entry_at(uint index) {
  return Entry(at(p.table.entries, index, ENTRY_BYTES));
}

Entry own_entry() {
  uint low = 0;
  for (uint left = p.table.size; left > 1; left -= left / 2) {
    if (entry_at(low + left / 2).first_group <= own_group()) low += left / 2;
  }
  return entry_at(low);
}

bool has_slot(uint slots, uint slot) {
  return (slots >> slot & 1u) != 0;
}

void visit(Address slots[SLOTS], uint index, bool vector) {
  uint bytes = vector ? 16 : ITEM_BYTES;
  uvec4 bits[SLOTS];
  [[unroll]] for (uint slot = 0; slot < SLOTS; ++slot)
    bits[slot] = has_slot(READS, slot) ? load_unit(at(slots[slot], index, bytes), bytes) : uvec4(0);
  update(bits, vector);
  [[unroll]] for (uint slot = 0; slot < SLOTS; ++slot) {
    if (has_slot(WRITES, slot)) store_unit(at(slots[slot], index, bytes), bytes, bits[slot]);
  }
}

void visit_own_part(Entry entry) {
  uint64_t first = uint64_t(own_group() - entry.first_group) * GROUP_ITEMS;
  uint64_t left = entry.count - first;
  uint count = left < GROUP_ITEMS ? uint(left) : GROUP_ITEMS;
  Address slots[SLOTS];
  uint skew = 0;
  [[unroll]] for (uint slot = 0; slot < SLOTS; ++slot) {
    slots[slot] = entry.slots[slot] + first * ITEM_BYTES;
    if (has_slot(READS | WRITES, slot)) skew |= uint(slots[slot]) & 15u;
  }
  uint vectors = skew == 0 ? count / VECTOR_ITEMS : 0;
  [[dont_unroll]] for (uint i = gl_LocalInvocationIndex; i < vectors; i += THREADS)
    visit(slots, i, true);
  [[dont_unroll]] for (uint i = vectors * VECTOR_ITEMS + gl_LocalInvocationIndex; i < count;
                       i += THREADS)
    visit(slots, i, false);
}

// As torch's, which keep NaN.
vec4 maximum(vec4 x, vec4 y) {
  return mix(mix(x, y, greaterThan(y, x)), y, isnan(y));
}

vec4 minimum(vec4 x, vec4 y) {
  return mix(mix(x, y, lessThan(y, x)), y, isnan(y));
}

// Exact at both ends.
vec4 lerp(vec4 from, vec4 to, vec4 weight) {
  vec4 way = to - from;
  return mix(to - way * (1 - weight), from + weight * way, lessThan(abs(weight), vec4(0.5)));
}
