// bfloat16 on float16 matrices. It has 8 bits of precision, so a line of it fits float16 exactly
// once a power of two brings its largest finite value to just below 2^15. Values of less than 2^-28
// of that one lose bits, or become 0.

// A range is the largest of these. Its top byte is an exponent plus 1, or 0 for what is not finite.
uint range_of(float x) {
  return (floatBitsToUint(x) << 1) + 0x01000000u;
}

uvec4 range_of(vec4 x) {
  return (floatBitsToUint(x) << 1) + 0x01000000u;
}

uint largest_of(uvec4 ranges) {
  return max(max(ranges.x, ranges.y), max(ranges.z, ranges.w));
}

// The power of two that brings a range to just below 2^top, as far as its inverse is a normal
// float.
float factor_for(uint range, uint top) {
  return uintBitsToFloat(clamp(254 + top - (range >> 24), 1, 253) << 23);
}

float inverse_of_power(float factor) {
  return uintBitsToFloat(0x7F000000u - floatBitsToUint(factor));
}

uvec2 as_halves(vec4 scaled) {
  return uvec2(packHalf2x16(scaled.xy), packHalf2x16(scaled.zw));
}

// x / (a b) for powers of two, in equal steps, since a b itself may be out of range.
vec4 unscaled(vec4 x, float a, vec4 b) {
  uvec4 both = 508 - (floatBitsToUint(a) >> 23) - (floatBitsToUint(b) >> 23);
  precise vec4 halfway = x * uintBitsToFloat(both >> 1 << 23);
  precise vec4 result = halfway * uintBitsToFloat(both + 1 >> 1 << 23);
  return result;
}
