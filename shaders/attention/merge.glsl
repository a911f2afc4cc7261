// Merges the parts of splits.glsl. It borrows the includer's `staged`, of at least two vectors for
// each thread: shared memory of its own would leave a core room for fewer workgroups.

Part merged(Part a, Part b) {
  float top = max(a.top, b.top);
  vec2 factors = vec2(weight_of(a.top, top), weight_of(b.top, top));
  return Part(a.total * factors.x + b.total * factors.y, top,
              a.sum * factors.x + b.sum * factors.y);
}

// Every `gap`th split from `first` on, in their order.
Part merged_parts(uvec3 row, uint quad, uint first, uint gap) {
  const uint HELD = FEW_REGISTERS || !MERGES ? 4 : 8;
  const Part EMPTY = Part(vec4(0), -FLOAT_MAX, 0);
  Part part = EMPTY;
  for (; first < p.splits; first += HELD * gap) {
    Part held[HELD];
    [[unroll]] for (uint i = 0; i < HELD; ++i) {
      uint split = min(first + i * gap, p.splits - 1);
      vec2 softmax = Handed(part_address(row, split, HEAD_QUADS)).value.xy;
      held[i] = Part(Handed(part_address(row, split, quad)).value, softmax.x, softmax.y);
    }
    [[unroll]] for (uint i = 0; i < HELD; ++i)
      part = merged(part, first + i * gap < p.splits ? held[i] : EMPTY);
  }
  return part;
}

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

// A workgroup takes some quads of one row, and `sharers` threads share each. That is a power of
// two.
void merge_splits(uint index) {
  uint thread = gl_LocalInvocationIndex;
  uint quads = THREADS >> findMSB(p.sharers);
  uint slabs = (HEAD_QUADS + quads - 1) >> findMSB(quads);
  uint quad = index % slabs * quads + (thread & quads - 1);
  uint way = thread >> findMSB(quads);
  index /= slabs;
  uint head = index / p.own_rows;
  uvec3 row = uvec3(head / p.query_heads, head % p.query_heads, index % p.own_rows);
  Part part = merged_parts(row, min(quad, HEAD_QUADS - 1), way, p.sharers);
  [[dont_unroll]] for (uint kept = p.sharers / 2; kept > 0; kept /= 2) {
    if (way >= kept && way < 2 * kept) {
      staged[thread] = floatBitsToUint(part.total);
      staged[THREADS + thread].xy = floatBitsToUint(vec2(part.top, part.sum));
    }
    barrier();
    if (way < kept) {
      uint other = thread + kept * quads;
      vec2 softmax = uintBitsToFloat(staged[THREADS + other].xy);
      part = merged(part, Part(uintBitsToFloat(staged[other]), softmax.x, softmax.y));
    }
  }
  if (way == 0 && quad < HEAD_QUADS) store_whole(row, quad, part);
}
