// Elements of any dtype, as float32 or int64. It includes floats.glsl. An element's `bits` are the
// low end of a uvec2, with zeros above them.
#include "floats.glsl"
#include "types.h"

// Macros, so that they can define other constants.
#define IS_REAL(type) ((type) <= BFLOAT16)
#define BYTES_OF(type)                          \
  ((type) == INT64                         ? 8u \
   : (type) == FLOAT32 || (type) == INT32  ? 4u \
   : (type) <= BFLOAT16 || (type) == INT16 ? 2u \
                                           : 1u)

// Element `i` of those that a load gave.
uvec2 item_of(uint type, uvec4 vector, uint i) {
  uint bytes = BYTES_OF(type);
  if (bytes == 8) return i == 0 ? vector.xy : vector.zw;
  uint word = vector[i * bytes / 4];
  return uvec2(bytes == 4 ? word : word >> i * bytes % 4 * 8 & (1u << 8 * bytes) - 1, 0);
}

// Puts element `i` into a vector that has zeros there.
void set_item(uint type, inout uvec4 vector, uint i, uvec2 bits) {
  uint bytes = BYTES_OF(type);
  if (bytes == 8) {
    vector = i == 0 ? uvec4(bits, vector.zw) : uvec4(vector.xy, bits);
  } else {
    vector[i * bytes / 4] |= bits.x << i * bytes % 4 * 8;
  }
}

uvec2 load_item(uint type, Address address) {
  uvec2 bits = load_unit(address, BYTES_OF(type)).xy;
  return uvec2(bits.x, BYTES_OF(type) == 8 ? bits.y : 0);
}

void store_item(uint type, Address address, uvec2 bits) {
  store_unit(address, BYTES_OF(type), uvec4(bits, 0, 0));
}

// Of a type that is narrower than int64 and not real.
int as_int(uint type, uvec2 bits) {
  if (type == BOOL) return int(bits.x != 0);
  if (type == INT8 || type == INT16) return bitfieldExtract(int(bits.x), 0, type == INT8 ? 8 : 16);
  return int(bits.x);
}

float as_real(uint type, uvec2 bits) {
  if (type == FLOAT32) return uintBitsToFloat(bits.x);
  if (IS_REAL(type)) return unpack_pair(type, bits.x).x;
  return type == INT64 ? float(int64_t(packUint2x32(bits))) : float(as_int(type, bits));
}

int64_t as_integer(uint type, uvec2 bits) {
  if (IS_REAL(type)) return int64_t(as_real(type, bits));
  return type == INT64 ? int64_t(packUint2x32(bits)) : int64_t(as_int(type, bits));
}

uint real_bits(uint type, float x) {
  if (type == FLOAT32) return floatBitsToUint(x);
  if (type == BFLOAT16) return round_to_bfloat16(x) >> 16;
  return TRUSTED_ROUNDING ? packHalf2x16(vec2(x, 0)) : round_to_float16(x);
}

// Both convert as torch does: reals round to nearest or truncate to integers, and integers wrap.
uvec2 bits_of(uint type, int64_t x) {
  if (IS_REAL(type)) return uvec2(real_bits(type, float(x)), 0);
  if (type == BOOL) return uvec2(x != 0, 0);
  uvec2 words = unpackUint2x32(uint64_t(x));
  if (type == INT64) return words;
  return uvec2(type == INT32 ? words.x : words.x & (type == INT16 ? 0xFFFFu : 0xFFu), 0);
}

uvec2 bits_of(uint type, float x) {
  if (IS_REAL(type)) return uvec2(real_bits(type, x), 0);
  // By its bits, since a GPU may take a denormal for zero.
  return type == BOOL ? uvec2(floatBitsToUint(x) << 1 != 0, 0) : bits_of(type, int64_t(x));
}
