// result = apply(a, b, c) for each element, where the including file defines `Value`, `value_of`
// and `apply`.
//
// A thread takes one vector along the innermost dimension, where each operand is aligned and
// contiguous, or constant. Layouts that allow no vectors, and the elements after the last vector,
// get a thread each. That is decided at run time, so that no new length needs a new pipeline.

uvec4 load_operand(uint type, Address address, bool vector) {
  if (type == ABSENT) return uvec4(0);
  if (type == SCALAR || type == INDEX) return unpackUint2x32(address).xyxy;
  uint bytes = BYTES_OF(type);
  if (vector) return load_unit(address, ITEMS * bytes);
  uvec2 bits = load_item(type, address);
  return bytes == 8 ? bits.xyxy
                    : uvec4(bits.x * (bytes == 1   ? 0x01010101u
                                      : bytes == 2 ? 0x10001u
                                                   : 1));
}

Value operand(uint type, uvec4 loaded, uint i) {
  if (type == ABSENT) return Value(0);
  if (type == SCALAR) return value_of(SCALAR_TYPE, loaded.xy);
  if (type == INDEX) return Value(int64_t(packUint2x32(loaded.xy)) + i);
  Value x = value_of(type, item_of(type, loaded, i));
  bool converts = type != COMMON && type != BOOL && COMMON != SCALAR_TYPE;
  if (converts && COMMON == FLOAT16) return Value(as_stored(FLOAT16, float(x)));
  return converts ? value_of(COMMON, bits_of(COMMON, x)) : x;
}

void main() {
  uint thread = group_index() * THREADS + gl_LocalInvocationIndex;
  if (thread >= p.threads) return;
  bool vector = thread < p.vectors;
  uint rest = vector ? thread * ITEMS : thread + p.vectors * (ITEMS - 1);

  uvec4 offsets = uvec4(0);
  [[unroll]] for (uint d = 0; d < MAX_DIMS; ++d) {
    if (d < p.dims) {
      uint outer = 0;
      if (d + 1 < MAX_DIMS && d + 1 < p.dims) {
        outer = rest / p.sizes[d % (MAX_DIMS - 1)];
        rest -= outer * p.sizes[d % (MAX_DIMS - 1)];
      }
      offsets += rest * uvec4(p.strides[d], p.strides[MAX_DIMS + d], p.strides[2 * MAX_DIMS + d],
                              p.strides[3 * MAX_DIMS + d]);
      rest = outer;
    }
  }

  uvec4 a = load_operand(TYPE_A, p.addresses[1] + offsets[1], vector && p.strides[MAX_DIMS] != 0);
  uvec4 b =
      load_operand(TYPE_B, p.addresses[2] + offsets[2], vector && p.strides[2 * MAX_DIMS] != 0);
  uvec4 c =
      load_operand(TYPE_C, p.addresses[3] + offsets[3], vector && p.strides[3 * MAX_DIMS] != 0);
  uvec4 result = uvec4(0);
  [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
    Value x = apply(operand(TYPE_A, a, i), operand(TYPE_B, b, i), operand(TYPE_C, c, i));
    set_item(TYPE, result, i, bits_of(TYPE, x));
  }
  if (vector) {
    store_unit(p.addresses[0] + offsets[0], ITEMS * BYTES_OF(TYPE), result);
  } else {
    store_item(TYPE, p.addresses[0] + offsets[0], result.xy);
  }
}
