// Places in a box, and indices read at them.

// This thread's coordinates, if it has any.
bool find_place(Box box, out ivec4 place) {
  uint rest = group_index() * THREADS + gl_LocalInvocationIndex;
  if (rest >= box.count) return false;
  [[unroll]] for (uint d = 0; d < BOX_DIMS - 1; ++d) {
    uint outer = 0;
    if (rest >= box.sizes[d]) outer = rest / box.sizes[d];
    place[d] = int(rest - outer * box.sizes[d]);
    rest = outer;
  }
  place[BOX_DIMS - 1] = int(rest);
  return true;
}

Address locate(Operand operand, ivec4 place) {
  int64_t offset = 0;
  [[unroll]] for (uint d = 0; d < BOX_DIMS; ++d)
    offset += int64_t(place[d]) * operand.strides[d];
  return operand.start + uint64_t(offset);
}

// Negative if it is to be skipped, as it is after a fault. The limit may be too large for
// fault.glsl.
int64_t checked_index(Indexer indexer, ivec4 place) {
  int64_t given = load_index(locate(indexer.indices, place), 0, INDEX_BYTES);
  int64_t index = NEGATIVES == FROM_THE_END && given < 0 ? given + indexer.limit : given;
  if (index < indexer.limit && (index >= 0 || NEGATIVES == SKIPPED)) return index;
  Fault(indexer.fault).index = given;
  Fault(indexer.fault).limit = indexer.limit;
  Fault(indexer.fault).raised = 1;
  return -1;
}
