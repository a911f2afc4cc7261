// Choosing a row's scale and offset, and turning floats into int8 codes.
//
// GPUs flush denormals and divide inexactly. So ranges are found on the bits, and rows with an
// extreme scale are moved by 2^64 into the range where the arithmetic is exact enough.

const float UP = 18446744073709551616.0;  // 2^64
const float DOWN = 1 / UP;

float power_of_two(int exponent) {
  return uintBitsToFloat(uint(exponent + 127) << 23);
}

uint magnitude_bits(float x) {
  return floatBitsToUint(x) & 0x7FFFFFFFu;
}

// x * 2^64, denormals included.
float magnify(float x) {
  if (magnitude_bits(x) >= 0x00800000u) return x * UP;
  float magnitude = float(magnitude_bits(x)) * power_of_two(-85);
  return floatBitsToInt(x) < 0 ? -magnitude : magnitude;
}

// x / 2^64, denormals included.
float shrink(float x) {
  if (abs(x) >= power_of_two(-62)) return x * DOWN;
  return uintBitsToFloat(uint(roundEven(abs(x) * power_of_two(85))) |
                         floatBitsToUint(x) & 0x80000000u);
}

// Extremes of sign-magnitude bit patterns, which need no conversion and do not drop a NaN.
struct Range {
  int signed_max;     // the largest positive value, if there is one
  uint unsigned_max;  // the most negative, if there is one
  uint unsigned_min;  // the one nearest zero, if all have the same sign
};
const Range NO_RANGE = Range(int(0x80000000u), 0u, 0xFFFFFFFFu);

// A 16-bit value is the high half of `bits`; the low half only breaks ties.
void widen(inout Range range, uint bits) {
  range.signed_max = max(range.signed_max, int(bits));
  range.unsigned_max = max(range.unsigned_max, bits);
  range.unsigned_min = min(range.unsigned_min, bits);
}

void widen(inout Range range, uvec4 vector) {
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    widen(range, vector[i]);
    if (TYPE != FLOAT32) widen(range, vector[i] << 16);
  }
}

float range_value(uint bits) {
  return TYPE == FLOAT32 ? uintBitsToFloat(bits) : unpack_pair(TYPE, bits).y;
}

// x / (power - 1). The remainder is exact, so the quotient is all but correctly rounded.
float divide_by_one_less(float x, float power) {
  float inverse = 1 / (power - 1);
  precise float quotient = x * inverse;
  precise float remainder = (x - quotient * power) + quotient;
  return quotient + remainder * inverse;
}

// The least and the greatest value.
vec2 ends_of(Range range) {
  return vec2(range_value(int(range.unsigned_max) < 0 ? range.unsigned_max : range.unsigned_min),
              range_value(range.signed_max >= 0 ? uint(range.signed_max) : range.unsigned_min));
}

// The scale and the offset.
vec2 scale_for(vec2 ends, bool symmetric) {
  float low = ends.x;
  float high = ends.y;
  uint largest = max(magnitude_bits(low), magnitude_bits(high));
  if (largest > floatBitsToUint(power_of_two(126))) return vec2(FLOAT_NAN, 0);

  vec2 constant_row = vec2(0, symmetric ? 0 : low);
  bool tiny = largest < floatBitsToUint(power_of_two(-30));
  if (tiny) {
    low = magnify(low);
    high = magnify(high);
  }
  precise float width = symmetric ? max(abs(low), abs(high)) : high - low;
  float scale = divide_by_one_less(width, symmetric ? 128 : 256);
  if (scale < power_of_two(tiny ? -62 : -126)) return constant_row;
  precise float offset = symmetric ? 0 : low + 128 * scale;
  return tiny ? vec2(scale * DOWN, shrink(offset)) : vec2(scale, offset);
}

struct Quantizer {
  float offset;
  float inverse;  // of scale * shift
  float shift;    // 1, or UP or DOWN for an extreme scale
  bool blank;     // every code is 0
};

Quantizer quantizer_for(float scale, float offset) {
  uint size = magnitude_bits(scale);
  float shift = size < floatBitsToUint(power_of_two(-100))  ? UP
                : size > floatBitsToUint(power_of_two(100)) ? DOWN
                                                            : 1;
  float shifted = shift == UP ? magnify(scale) : scale * shift;
  float inverse = 1 / shifted;
  inverse = fma(fma(-shifted, inverse, 1), inverse, inverse);
  return Quantizer(offset, inverse, shift, size == 0 || size >= 0x7F800000u);
}

vec4 shifted_difference(vec4 x, Quantizer q) {
  precise vec4 difference = (x - q.offset) * q.shift;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    bool tiny = q.shift == UP && max(abs(x[i]), abs(q.offset)) < power_of_two(-30);
    if (tiny) difference[i] = magnify(x[i]) - magnify(q.offset);
  }
  return difference;
}

// At 1.5 * 2^23 a float's ULP is 1, so adding this rounds to even and leaves code + 128 in the low
// byte: the biased code.
const float ROUNDER = 12582912.0 + 128;

// For any scale and any values.
vec4 careful_biased_codes(vec4 x, Quantizer q) {
  vec4 difference = q.shift == 1 ? rounded_difference(x, q.offset) : shifted_difference(x, q);
  vec4 quotient = difference * q.inverse;
  return clamp(mix(quotient, vec4(0), isnan(quotient)), -128, 127) + ROUNDER;
}

vec4 plain_biased_codes(vec4 x, Quantizer q) {
  return fma(rounded_difference(x, q.offset), vec4(q.inverse), vec4(ROUNDER));
}

// Whether `plain_biased_codes` will do for all values between two ends.
bool is_plain(Quantizer q, vec2 ends) {
  // On the bits, or a compiler could cancel ROUNDER and its rounding with it.
  ivec2 codes = floatBitsToInt(plain_biased_codes(ends.xyxy, q).xy);
  return q.shift == 1 && codes.x >= floatBitsToInt(ROUNDER - 128) &&
         uint(codes.y) <= floatBitsToUint(ROUNDER + 127);
}

// Four codes in a word. Adds them to `sum`.
uint pack_codes(vec4 biased, inout int sum) {
  const uint BASE = 0x4B400000u;
  uvec4 bits = floatBitsToUint(biased);
  sum += int(bits.x + bits.y + bits.z + bits.w - 4 * (BASE + 128));
  uint bytes = bits.x + (bits.y << 8) + (bits.z << 16) + (bits.w << 24) - BASE * 0x01010101u;
  return bytes ^ 0x80808080u;
}

// With `whole`, the row is aligned and ends with a vector.
uint items_in(uint vector, uint columns, bool whole) {
  return whole ? VECTOR_ITEMS : min(columns - vector * VECTOR_ITEMS, VECTOR_ITEMS);
}

// The result must be `padded` before use.
uvec4 load_vector(Address row, uint vector, uint columns, bool whole) {
  Address address = at(row, vector, 16);
  if (whole) return Vector(address).value;
  return load_unaligned(address, items_in(vector, columns, false) * ITEM_BYTES);
}

uvec4 mask_of_first(uint bytes) {
  uvec4 starts = uvec4(0, 4, 8, 12);
  uvec4 partial = (uvec4(1) << 8 * (bytes % 4)) - 1;
  return mix(mix(uvec4(0), partial, lessThan(starts, uvec4(bytes))), uvec4(0xFFFFFFFFu),
             lessThanEqual(starts + 4, uvec4(bytes)));
}

// The first `items` elements, then copies of the first, which leave a range as it is.
uvec4 padded(uvec4 vector, uint items) {
  [[dont_flatten]] if (items < VECTOR_ITEMS) {
    uint first = TYPE == FLOAT32 ? vector.x : (vector.x & 0xFFFFu) * 0x10001u;
    uvec4 kept = mask_of_first(items * ITEM_BYTES);
    vector = vector & kept | first & ~kept;
  }
  return vector;
}

// The codes of a padded vector's first `items` elements, then zeros.
uvec2 codes_of(uvec4 vector, uint items, Quantizer quantizer, bool plain, inout int sum) {
  uvec2 words = uvec2(0);
  [[unroll]] for (uint q = 0; q < VECTOR_QUADS; ++q) {
    vec4 x = get_quad(vector, q);
    words[q] = pack_codes(
        plain ? plain_biased_codes(x, quantizer) : careful_biased_codes(x, quantizer), sum);
  }
  [[dont_flatten]] if (items < VECTOR_ITEMS) {
    sum -= int(VECTOR_ITEMS - items) * (int(words.x << 24) >> 24);
    words &= mask_of_first(items).xy;
  }
  return words;
}
