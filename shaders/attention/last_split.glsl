// Merges the splits in the dispatch that makes them. It needs merge.glsl.

layout(buffer_reference, buffer_reference_align = 4) coherent buffer Counter {
  uint value;
};

// With MERGES there is no second dispatch. Each workgroup counts itself when it has stored its
// parts, and the last of the splits of a `bundle` merges them. None waits for another.
bool is_last_split(uint bundle) {
  memoryBarrierBuffer();
  barrier();
  if (gl_LocalInvocationIndex == 0) {
    Counter counter = Counter(at(p.mask_ranges, bundle, 4));
    uint before = staged[0].x = atomicAdd(counter.value, 1);
    if (before == p.splits - 1) counter.value = 0;
    memoryBarrierBuffer();
  }
  barrier();
  return staged[0].x == p.splits - 1;
}

// Of `count` query heads from `row` on, by the `member`th of so many threads.
void merge_rows(uvec3 row, uint count, uint member, uint threads) {
  memoryBarrierBuffer();
  [[dont_unroll]] for (uint i = member; i < count * HEAD_QUADS; i += threads) {
    uvec3 own_row = row + uvec3(0, i / HEAD_QUADS, 0);
    store_whole(own_row, i % HEAD_QUADS, merged_parts(own_row, i % HEAD_QUADS, 0, 1));
  }
}
