// Sets to -1 each key that a later entry has too, so that the last write to a place is the only
// one. Either the entries bid for their keys in a table of owners, which starts at zero, or they
// have been sorted. A thread takes one entry.
#include "parameters.h"
PUSH_CONSTANTS(ClaimParameters);

void main() {
  uint entry = (p.groups.first + group_index()) * THREADS + gl_LocalInvocationIndex;
  if (group_index() >= p.groups.count || entry >= p.entries) return;
  if (p.step == DROP_SORTED) {
    if (entry + 1 == p.entries) return;
    if (load_index(p.sorted_keys, entry, 8) != load_index(p.sorted_keys, entry + 1, 8)) return;
    Long(at(p.keys, uint(load_index(p.order, entry, 8)), 8)).value = -1;
    return;
  }
  Long key = Long(at(p.keys, entry, 8));
  if (key.value < 0) return;
  Word owner = Word(p.owners + uint64_t(key.value) * 4);
  if (p.step == CLAIM) {
    atomicMax(owner.value, entry);
  } else if (owner.value != entry) {
    key.value = -1;
  }
}
