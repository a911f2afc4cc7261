// The float64 arithmetic of rotary tables, in integers, since many GPUs have no float64.
// Conversions, products and quotients are exact, sines and cosines within one unit, and powers
// within two. A thread takes one element.
#include "../common/groups.h"

BEGIN_FAMILY(doubles);

const uint FROM_FLOAT32 = 0;
const uint FROM_INT64 = 1;
const uint TO_FLOAT32 = 2;
const uint MULTIPLY = 3;
const uint DIVIDE = 4;
const uint RECIPROCAL = 5;
const uint POWER = 6;  // of `number`, which is finite and at least 2
const uint SINE = 7;
const uint COSINE = 8;
const uint TO_ODD_FLOAT32 = 9;  // odd if inexact, so that rounding it to 16 bits is right

BEGIN_CONSTANTS;
CONSTANT(3, uint, OP, MULTIPLY);
END_CONSTANTS;

// All are contiguous.
struct Parameters {
  Address result;
  Address a;
  Address b;  // or 0, for `number`
  uint64_t number;
  uint64_t count;
  Groups groups;
};
SHADER(doubles, Parameters);

END_FAMILY;

#ifndef __cplusplus
PUSH_CONSTANTS(Parameters);

// Its size is mantissa * 2^(exponent - 63). The mantissa is 0 or has its top bit set, and its last
// bit stands for all that were dropped.
struct Real {
  bool negative;
  int exponent;
  uint64_t mantissa;
};

// The exponents of an infinity and a NaN, which no finite factor brings back into range.
const int INFINITE = 1 << 16;
const int UNDEFINED = 1 << 20;
const uint64_t ONE = 1ul << 63;
const Real HALF_PI = Real(false, 0, 0xC90FDAA22168C235ul);
const uint64_t LN_2 = 0xB17217F7D1CF79ABul;  // in units of 2^-64
// 128 zeros, and then the bits of 2 / pi.
const uint64_t TWO_OVER_PI[21] = {0ul,
                                  0ul,
                                  0xA2F9836E4E441529ul,
                                  0xFC2757D1F534DDC0ul,
                                  0xDB6295993C439041ul,
                                  0xFE5163ABDEBBC561ul,
                                  0xB7246E3A424DD2E0ul,
                                  0x06492EEA09D1921Cul,
                                  0xFE1DEB1CB129A73Eul,
                                  0xE88235F52EBB4484ul,
                                  0xE99C7026B45F7E41ul,
                                  0x3991D639835339F4ul,
                                  0x9C845F8BBDF9283Bul,
                                  0x1FF897FFDE05980Ful,
                                  0xEF2F118B5A0A6D1Ful,
                                  0x6D367ECF27CB09B7ul,
                                  0x4F463F669E5FEA2Dul,
                                  0x7527BAC7EBE5F17Bul,
                                  0x3D0739F78A5292EAul,
                                  0x6BFB5FB11F8D5D08ul,
                                  0x56033046FC7B6BABul};

// The top 64 bits of two words after a shift to the left, by 0 to 63.
uint64_t shifted(uint64_t high, uint64_t low, int shift) {
  return high << shift | low >> 1 >> 63 - shift;
}

// `exponent` is that of the high word's top bit.
Real normalized(bool negative, int exponent, uint64_t high, uint64_t low) {
  uvec2 words = unpackUint2x32(high);
  int shift = words.y != 0 ? 31 - findMSB(words.y) : min(63 - findMSB(words.x), 63);
  return Real(negative, exponent - shift, shifted(high, low, shift) | uint64_t(low << shift != 0));
}

// Of a format with so many bits of exponent and of fraction.
Real decoded(uint64_t bits, int exponent_bits, int fraction_bits) {
  int top = (1 << exponent_bits) - 1;
  int field = int(bits >> fraction_bits) & top;
  uint64_t fraction = bits << 64 - fraction_bits >> 1;
  bool negative = bits >> exponent_bits + fraction_bits != 0;
  if (field == top) return Real(negative, fraction != 0 ? UNDEFINED : INFINITE, ONE);
  return normalized(negative, max(field, 1) - top / 2, field != 0 ? ONE + fraction : fraction, 0);
}

uint64_t encoded(Real x, int exponent_bits, int fraction_bits) {
  int top = (1 << exponent_bits) - 1;
  int field = x.exponent + top / 2;
  int dropped = 63 - fraction_bits + max(1 - field, 0);
  uint64_t bits = 0;
  if (x.mantissa != 0 && field >= top) {
    bits = uint64_t(2 * top + int(x.exponent > UNDEFINED / 2)) << fraction_bits - 1;
  } else if (x.mantissa != 0 && dropped <= 64) {
    uint64_t kept = x.mantissa >> 1 >> dropped - 1;
    uint64_t rest = x.mantissa << 64 - dropped;
    bool rounds_up = rest > ONE || (rest == ONE && uint(kept) % 2 == 1);
    if (OP == TO_ODD_FLOAT32) rounds_up = rest != 0 && uint(kept) % 2 == 0;
    // The leading bit, and any carry, add to the exponent.
    bits = (uint64_t(max(field - 1, 0)) << fraction_bits) + kept + uint64_t(rounds_up);
  }
  return bits + (uint64_t(x.negative) << exponent_bits + fraction_bits);
}

uint64_t high_product(uint64_t a, uint64_t b) {
  uvec2 x = unpackUint2x32(a);
  uvec2 y = unpackUint2x32(b);
  uint64_t first = uint64_t(x.y) * y.x + (uint64_t(x.x) * y.x >> 32);
  uint64_t second = uint64_t(x.x) * y.y + uint(first);
  return uint64_t(x.y) * y.y + (first >> 32) + (second >> 32);
}

Real product(Real a, Real b) {
  int exponent = a.exponent + b.exponent + 1;
  if (exponent > INFINITE / 2 && (a.mantissa == 0 || b.mantissa == 0))
    return Real(false, UNDEFINED, ONE);
  return normalized(a.negative != b.negative, exponent, high_product(a.mantissa, b.mantissa),
                    a.mantissa * b.mantissa);
}

Real quotient(Real a, Real b) {
  bool negative = a.negative != b.negative;
  if (max(a.exponent, b.exponent) == UNDEFINED || min(a.exponent, b.exponent) == INFINITE ||
      (a.mantissa | b.mantissa) == 0) {
    return Real(false, UNDEFINED, ONE);
  }
  if (b.mantissa == 0) return Real(negative, INFINITE, ONE);
  // Long division. A stored mantissa ends in zeros, so halving it loses nothing.
  uint64_t rest = a.mantissa >> 1;
  uint64_t digits = 0;
  [[dont_unroll]] for (uint i = 0; i < 64; ++i) {
    bool fits = rest >= b.mantissa >> 1;
    digits = digits << 1 | uint64_t(fits);
    rest = (fits ? rest - (b.mantissa >> 1) : rest) << 1;
  }
  return normalized(negative, a.exponent - b.exponent, digits, uint64_t(rest != 0));
}

// Of at least 2. Each squaring of the mantissa gives one more bit.
Real logarithm(Real x) {
  uint64_t fraction = 0;
  [[dont_unroll]] for (uint i = 0; i < 64; ++i) {
    uint64_t square = high_product(x.mantissa, x.mantissa);
    fraction = fraction << 1 | square >> 63;
    x.mantissa = square >= ONE ? square : square << 1;
  }
  return normalized(false, 63, x.exponent, fraction);
}

Real two_to_the(Real x) {
  if (x.exponent > UNDEFINED / 2) return x;
  if (x.exponent > 11) return Real(false, x.negative ? -INFINITE : INFINITE, ONE);
  int whole = x.exponent >= 0 ? int(x.mantissa >> 63 - x.exponent) : 0;
  uint64_t fraction = x.exponent >= 0     ? x.mantissa << x.exponent + 1
                      : x.exponent >= -64 ? x.mantissa >> -1 - x.exponent
                                          : 0;
  if (x.negative) {
    whole = -whole - int(fraction != 0);
    fraction = -fraction;
  }
  // Taylor's series, in units of 2^-63.
  uint64_t natural = high_product(fraction, LN_2);
  uint64_t sum = ONE;
  [[unroll]] for (uint n = 20; n > 0; --n)
    sum = ONE + high_product(high_product(natural, ~0ul / n), sum);
  return Real(false, whole, sum);
}

// Takes the nearest number of quarter turns off a positive x, and returns it. Bits of 2 / pi that
// would give whole turns are skipped.
uint reduce(inout Real x) {
  int first = x.exponent + 63;
  uint64_t words[3];
  [[unroll]] for (int i = 0; i < 3; ++i)
    words[i] = shifted(TWO_OVER_PI[first / 64 + i], TWO_OVER_PI[first / 64 + i + 1], first % 64);
  uint64_t carried = high_product(x.mantissa, words[2]);
  uint64_t middle = x.mantissa * words[1] + carried;
  uint64_t high =
      x.mantissa * words[0] + high_product(x.mantissa, words[1]) + uint64_t(middle < carried);
  uint64_t upper = shifted(high, middle, 2);
  uint64_t lower = shifted(middle, x.mantissa * words[2], 2);
  bool is_short = upper >= ONE;
  x = product(normalized(is_short, -1, is_short ? ~upper : upper, is_short ? ~lower : lower),
              HALF_PI);
  return uint(high >> 62) + uint(is_short);
}

Real sine(Real x) {
  if (x.exponent >= INFINITE) return Real(false, UNDEFINED, ONE);
  bool negative = x.negative && OP == SINE;
  x.negative = false;
  uint quarters = uint(OP == COSINE);
  if (x.exponent >= -1) quarters += reduce(x);
  bool is_cosine = quarters % 2 == 1;
  // Taylor's series in fixed point. The square is in units of 2^-64, and the sum in units of 2^-63.
  uint64_t fixed_x = x.exponent >= -64 ? x.mantissa >> -1 - x.exponent : 0;
  uint64_t square = high_product(fixed_x, fixed_x);
  uint64_t sum = ONE;
  [[unroll]] for (uint n = 20; n > 0; n -= 2) {
    uint64_t factor = is_cosine ? ~0ul / (n * (n - 1)) : ~0ul / (n * (n + 1));
    sum = ONE - high_product(high_product(square, factor), sum);
  }
  Real series = normalized(negative != (quarters % 4 >= 2), 0, sum, 0);
  return is_cosine ? series : product(series, x);
}

void main() {
  uint64_t i = uint64_t(p.groups.first + group_index()) * THREADS + gl_LocalInvocationIndex;
  if (group_index() >= p.groups.count || i >= p.count) return;
  int64_t bits = OP == FROM_FLOAT32 ? int64_t(Word(p.a + 4 * i).value) : Long(p.a + 8 * i).value;
  Real x = OP == FROM_FLOAT32 ? decoded(bits, 8, 23)
           : OP == FROM_INT64 ? normalized(bits < 0, 63, bits < 0 ? -bits : bits, 0)
                              : decoded(bits, 11, 52);
  if (OP == MULTIPLY || OP == DIVIDE) {
    uint64_t other = Long((p.b != 0 ? p.b : p.a) + 8 * i).value;
    Real y = decoded(p.b != 0 ? other : p.number, 11, 52);
    x = OP == MULTIPLY ? product(x, y) : quotient(x, y);
  }
  if (OP == RECIPROCAL) x = quotient(Real(false, 0, ONE), x);
  if (OP == POWER) x = two_to_the(product(x, logarithm(decoded(p.number, 11, 52))));
  if (OP == SINE || OP == COSINE) x = sine(x);
  if (OP == TO_FLOAT32 || OP == TO_ODD_FLOAT32) {
    Word(p.result + 4 * i).value = uint(encoded(x, 8, 23));
  } else {
    Long(p.result + 8 * i).value = int64_t(encoded(x, 11, 52));
  }
}
#endif
