// VECTOR_ITEMS elements of a row as float32, in the first VECTOR_QUADS columns of a matrix. With
// `whole`, the row is aligned and ends with a vector. It needs floats.glsl.
#define Items mat2x4
#define FOR_QUADS(q) [[unroll]] for (uint q = 0; q < VECTOR_QUADS; ++q)

// Zeros past the row's end. No load waits behind a branch.
Items load_items(uint type, Address row, uint vector, uint width, bool whole) {
  uint first = vector * VECTOR_ITEMS;
  Items items = Items(0);
  if (!whole) {
    [[unroll]] for (uint i = 0; i < VECTOR_ITEMS; ++i) {
      float x = load_float(type, row, min(first + i, width - 1));
      items[i / 4][i % 4] = first + i < width ? x : 0;
    }
    return items;
  }
  uint bytes = type == FLOAT32 ? 4 : 2;
  Address address = at(row, min(first, width - VECTOR_ITEMS), bytes);
  uvec4 bits = uvec4(0);
  FOR_QUADS(q) {
    if (q == 0 || type == FLOAT32) {
      bits = load_unit(address + 16 * q, min(VECTOR_ITEMS * bytes, 16));
      bits = first < width ? bits : uvec4(0);
    }
    items[q] = get_quad(type, bits, q);
  }
  return items;
}

// Stores nothing past the row's end.
void store_items(Address row, uint vector, uint width, bool whole, Items items) {
  uint first = vector * VECTOR_ITEMS;
  if (!whole) {
    [[unroll]] for (uint i = 0; i < VECTOR_ITEMS; ++i) {
      if (first + i < width) store_float(row, first + i, items[i / 4][i % 4]);
    }
    return;
  }
  uvec4 bits = uvec4(0);
  FOR_QUADS(q) set_quad(bits, q, items[q]);
  if (first < width) Vector(at(row, vector, 16)).value = bits;
}

Items as_stored(Items items) {
  [[unroll]] for (uint i = 0; i < VECTOR_ITEMS; ++i)
    items[i / 4][i % 4] = as_stored(TYPE, items[i / 4][i % 4]);
  return items;
}

float dot_of(Items a, Items b) {
  return dot(a[0], b[0]) + (VECTOR_QUADS > 1 ? dot(a[1], b[1]) : 0);
}
