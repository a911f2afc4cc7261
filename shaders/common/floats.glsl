// The three floating types, to and from float32. A vector is 16 bytes; a quad is four elements.

const uint ITEM_BYTES = TYPE == FLOAT32 ? 4 : 2;
const uint VECTOR_ITEMS = 16 / ITEM_BYTES;
const uint VECTOR_QUADS = VECTOR_ITEMS / 4;

#define FLOAT_NAN uintBitsToFloat(0x7FC00000u)
#define FLOAT_INFINITY uintBitsToFloat(0x7F800000u)
const float FLOAT_MAX = 3.4028234664e38;
const float LOG2_E = 1.44269504089;

// Where unpackHalf2x16 may flush a denormal, it becomes the last bits of a float near 0.5 instead.
vec2 unpack_halves(uint word) {
  vec2 unpacked = unpackHalf2x16(word);
  if (!FLUSHES_HALVES) return unpacked;
  uvec2 bits = uvec2(word, word >> 16);
  precise vec2 size = uintBitsToFloat(bits & 0x3FFu | 0x3F000000u) - 0.5;
  vec2 small = uintBitsToFloat(floatBitsToUint(size) | bits << 16 & 0x80000000u);
  return mix(unpacked, small, equal(bits & 0x7C00u, uvec2(0)));
}

vec2 unpack_pair(uint type, uint word) {
  if (type == FLOAT16) return unpack_halves(word);
  return uintBitsToFloat(uvec2(word << 16, word & 0xFFFF0000u));
}

// Rounds to nearest even; the result is the high half.
uint round_to_bfloat16(float x) {
  uint bits = floatBitsToUint(x);
  return isnan(x) ? 0x7FC00000u : bits + 0x7FFFu + (bits >> 16 & 1u);
}

// A conversion to a bfloat16 type need not round to nearest, so this comes first.
float rounded_for(uint type, float x) {
  return type == BFLOAT16 ? uintBitsToFloat(round_to_bfloat16(x) & 0xFFFF0000u) : x;
}

// packHalf2x16 may truncate or flush. Adding a power of two whose float32 ULP is x's float16 ULP
// does the rounding instead, denormals included, and leaves the mantissa in the low bits.
uint round_to_float16(float x) {
  float magnitude = min(abs(x), 65536.0);
  uint exponent = max(floatBitsToUint(magnitude) >> 23, 113u);
  uint anchor = (exponent + 13) << 23;
  float rounded = magnitude + uintBitsToFloat(anchor);
  uint bits = ((exponent - 113) << 10) + (floatBitsToUint(rounded) - anchor);
  return isnan(x) ? 0x7E00u : bits | (floatBitsToUint(x) >> 16 & 0x8000u);
}

// What x would be after a store and a load. NVIDIA drops a packHalf2x16 that is unpacked again.
float as_stored(uint type, float x) {
  return type == FLOAT16 ? unpack_halves(round_to_float16(x)).x : rounded_for(type, x);
}

uint pack_pair(vec2 x) {
  if (TYPE == BFLOAT16) return round_to_bfloat16(x.x) >> 16 | round_to_bfloat16(x.y) & 0xFFFF0000u;
  return TRUSTED_ROUNDING ? packHalf2x16(x) : round_to_float16(x.x) | round_to_float16(x.y) << 16;
}

vec4 get_quad(uint type, uvec4 vector, uint quad) {
  if (type == FLOAT32) return uintBitsToFloat(vector);
  uvec2 words = quad == 0 ? vector.xy : vector.zw;
  return vec4(unpack_pair(type, words.x), unpack_pair(type, words.y));
}

vec4 get_quad(uvec4 vector, uint quad) {
  return get_quad(TYPE, vector, quad);
}

void set_quad(inout uvec4 vector, uint quad, vec4 x) {
  if (TYPE == FLOAT32) {
    vector = floatBitsToUint(x);
  } else if (quad == 0) {
    vector.xy = uvec2(pack_pair(x.xy), pack_pair(x.zw));
  } else {
    vector.zw = uvec2(pack_pair(x.xy), pack_pair(x.zw));
  }
}

// set_quad in a third of the instructions for bfloat16, whose stores otherwise bound a kernel on
// the fastest memory. x - 65536 x has x's bfloat16 ULP, so the subtraction rounds to even and the
// addition is exact. Denormals flush, and magnitudes from 2^112 on stop being finite. `precise`
// does not cover fma, and Mesa folds these two away, so only a trusted driver gets them.
void set_moderate_quad(inout uvec4 vector, uint quad, vec4 x) {
  if (TYPE != BFLOAT16 || !TRUSTED_ROUNDING) {
    set_quad(vector, quad, x);
    return;
  }
  precise vec4 rounded = fma(x, vec4(65536), fma(x, vec4(-65536), x));
  uvec4 bits = floatBitsToUint(rounded);
  uvec2 words = bits.xz >> 16 | bits.yw & 0xFFFF0000u;
  vector = quad == 0 ? uvec4(words, vector.zw) : uvec4(vector.xy, words);
}

float load_float(uint type, Address base, uint index) {
  if (type == FLOAT32) return Float(at(base, index, 4)).value;
  return unpack_pair(type, uint(Short(at(base, index, 2)).value)).x;
}

void store_float(Address base, uint index, float x) {
  if (TYPE == FLOAT32) {
    Float(at(base, index, 4)).value = x;
  } else {
    Short(at(base, index, 2)).value = uint16_t(pack_pair(vec2(x, 0)));
  }
}

// Into one of some contiguous rows of `length` elements, the first of which is aligned.
void store_quad(Address row, uint quad, uint length, vec4 x) {
  if (length % 4 == 0) {
    uvec4 bits = uvec4(0);
    set_quad(bits, 0, x);
    store_unit(at(row, quad, 4 * ITEM_BYTES), 4 * ITEM_BYTES, bits);
    return;
  }
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    if (4 * quad + i < length) store_float(row, 4 * quad + i, x[i]);
  }
}

// x - y, rounded before anything else uses it. Metal's compiler is not known to regroup it.
vec4 rounded_difference(vec4 x, float y) {
  if (COSTLY_PRECISE) return x - y;
  precise vec4 difference = x - y;
  return difference;
}

// Drivers' tanh loses small arguments and may overflow to NaN on large ones.
vec4 accurate_tanh(vec4 y) {
  vec4 s = y * y;
  vec4 near_zero = y + y * s * (-1.0 / 3 + s * (2.0 / 15 + s * (-17.0 / 315 + s * (62.0 / 2835))));
  vec4 far = 1 - 2 / (exp2(min(abs(y), 16) * (2 * LOG2_E)) + 1);
  return mix(near_zero, mix(far, -far, lessThan(y, vec4(0))), greaterThan(s, vec4(0.09)));
}

float sum_of(vec4 x) {
  return (x.x + x.y) + (x.z + x.w);
}

float max_of(vec4 x) {
  return max(max(x.x, x.y), max(x.z, x.w));
}
