// Merges the parts of splits.glsl. It borrows the includer's `staged`, of at least two vectors for
// each thread: shared memory of its own would leave a core room for fewer workgroups.

Part merged(Part a, Part b) {
  float top = max(a.top, b.top);
  vec2 factors = vec2(weight_of(a.top, top), weight_of(b.top, top));
  return Part(a.total * factors.x + b.total * factors.y, top,
              a.sum * factors.x + b.sum * factors.y);
}

#ifndef Element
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
#endif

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
#ifdef Element
  const uint HELD = 4;
  const Part EMPTY = Part(vec4(0), -FLOAT_MAX, 0);
  Part part = EMPTY;
  for (uint first = way; first < p.splits; first += HELD * p.sharers) {
    Part held[HELD];
    [[unroll]] for (uint i = 0; i < HELD; ++i) {
      uint split = min(first + i * p.sharers, p.splits - 1);
      vec2 softmax = uintBitsToFloat(Pair(part_address(row, split, HEAD_QUADS)).value);
      uvec4 total = Vector(part_address(row, split, min(quad, HEAD_QUADS - 1))).value;
      held[i] = Part(uintBitsToFloat(total), softmax.x, softmax.y);
    }
    [[unroll]] for (uint i = 0; i < HELD; ++i)
      part = merged(part, first + i * p.sharers < p.splits ? held[i] : EMPTY);
  }
#else
  Part part = merged_parts(row, min(quad, HEAD_QUADS - 1), way, p.sharers);
#endif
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
#ifdef Element
  if (way == 0 && quad < HEAD_QUADS) store_part(row, 0, quad, part);
#else
  if (way == 0 && quad < HEAD_QUADS) store_whole(row, quad, part);
#endif
}
