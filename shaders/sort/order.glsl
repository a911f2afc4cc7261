// Compares elements by their bits, since a GPU may take a denormal for zero. It needs values.glsl.

// Of a real type.
uint magnitude_bits(uint type, uvec2 bits) {
  return bits.x & (type == FLOAT32 ? 0x7FFFFFFFu : 0x7FFFu);
}

bool is_nonzero(uint type, uvec2 bits) {
  return IS_REAL(type) ? magnitude_bits(type, bits) != 0 : bits != uvec2(0);
}

bool is_nan(uint type, uvec2 bits) {
  uint infinity = type == FLOAT32 ? 0x7F800000u : type == FLOAT16 ? 0x7C00u : 0x7F80u;
  return IS_REAL(type) && magnitude_bits(type, bits) > infinity;
}

// The words of an unsigned integer that is ordered as the element is. The two zeros are equal, and
// so are all NaNs, which come last. Only int64 uses the high word.
uvec2 order_key(uint type, uvec2 bits) {
  const uint MIDDLE = 0x80000000u;
  if (type == INT64) return uvec2(bits.x, bits.y ^ MIDDLE);
  if (!IS_REAL(type)) return uvec2(uint(as_int(type, bits)) ^ MIDDLE, 0);
  uint magnitude = magnitude_bits(type, bits);
  uint key = magnitude == bits.x ? MIDDLE + magnitude : MIDDLE - magnitude;
  return uvec2(is_nan(type, bits) ? ~0u : key, 0);
}

// The float32 that has a key.
float real_of_key(uint key) {
  const uint MIDDLE = 0x80000000u;
  return uintBitsToFloat(key >= MIDDLE ? key - MIDDLE : MIDDLE - key | MIDDLE);
}
