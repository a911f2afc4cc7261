// Elementary functions to within a few ULP of float32, with C's results for special values. Vulkan
// promises much less of its own: its sine may be wrong by 2^-11, and only between -pi and pi.
// It needs floats.glsl.

const float PI = 3.14159265359;
const float LN_2 = 0.69314718056;
const float SQRT_HALF = 0.70710678119;

bool is_finite(float x) {
  return abs(x) <= FLOAT_MAX;
}

bool sign_bit(float x) {
  return floatBitsToInt(x) < 0;
}

float with_sign_of(float x, float y) {
  return uintBitsToFloat(floatBitsToUint(x) & 0x7FFFFFFFu | floatBitsToUint(y) & 0x80000000u);
}

// The leading 12 bits, whose products with each other are exact.
float high_half(float x) {
  return uintBitsToFloat(floatBitsToUint(x) & 0xFFFFF000u);
}

// a - x y with hardly any error, for x y near a. A driver's fma need not be fused.
float residual(float a, float x, float y) {
  precise float x_low = x - high_half(x);
  precise float y_low = y - high_half(y);
  precise float rest =
      a - high_half(x) * high_half(y) - high_half(x) * y_low - x_low * high_half(y) - x_low * y_low;
  return rest;
}

// A driver multiplies by a rounded reciprocal, so that 41 / 41 need not be 1, and takes the
// reciprocal of a number past 2^126 for zero.
float quick_quotient(float a, float b) {
  float scale = abs(b) > 1e30 ? 0.25 : 1;
  precise float quotient = (a * scale) / (b * scale);
  return quotient;
}

float quotient(float a, float b) {
  float rough = quick_quotient(a, b);
  // The low half of a tiny number would be flushed to zero, so those are moved up by 2^48.
  const float TINY = 5.4e-20, UP = 281474976710656.0;
  float up = min(abs(a), abs(rough)) < TINY ? UP : 1;
  float both_up = abs(b) < TINY ? UP : 1;
  precise float rest = residual(a * up * both_up, rough * up, b * both_up);
  precise float better = (rough * up + quick_quotient(rest, b * both_up)) * (up == 1 ? 1 : 1 / UP);
  return is_finite(better) && rough != 0 ? better : rough;
}

float square_root(float x) {
  float rough = x < 0 ? FLOAT_NAN : sqrt(x);
  precise float better = rough + residual(x, rough, rough) / (2 * rough);
  return is_finite(better) && x > 1e-28 ? better : rough;
}

// x 2^n, in two steps, since 2^n alone may overflow.
float times_power_of_two(float x, float n) {
  int whole = int(clamp(n, -250, 250));
  precise float scaled =
      x * intBitsToFloat((whole / 2 + 127) << 23) * intBitsToFloat((whole - whole / 2 + 127) << 23);
  return scaled;
}

// Wrong by about |x| ULP, which does not matter beside a 1.
float quick_exp(float x) {
  return exp2(x * LOG2_E);
}

float exponential(float x) {
  float bounded = clamp(x, -110, 110);
  float n = roundEven(bounded * LOG2_E);
  precise float rest = bounded - n * 0.693359375 + n * 2.12194440e-4;
  return isnan(x) ? x : times_power_of_two(quick_exp(rest), n);
}

float exp_minus_one(float x) {
  float series = 1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040 + x / 40320)));
  return abs(x) < 0.5 ? x + x * x * (0.5 + x * (1.0 / 6 + x * series)) : exponential(x) - 1;
}

// log(1 + x) for 1 + x between the roots of 1/2 and of 2.
float log_near_one(float x) {
  float s = x / (2 + x);
  float t = s * s;
  return x - s * (x - t * (2.0 / 3 + t * (2.0 / 5 + t * (2.0 / 7 + t * (2.0 / 9)))));
}

// For a positive, finite x = m 2^e with m near 1: e and log(m).
vec2 log_parts(float x) {
  bool denormal = floatBitsToInt(x) < 0x800000;
  int bits = floatBitsToInt(denormal ? float(floatBitsToInt(x)) : x);
  int exponent = (bits - floatBitsToInt(SQRT_HALF)) >> 23;
  return vec2(denormal ? exponent - 149 : exponent,
              log_near_one(intBitsToFloat(bits - (exponent << 23)) - 1));
}

// `of_two` and `of_e` are the logarithms of 2 and e in the wanted base.
float logarithm(float x, float of_two, float of_e) {
  vec2 parts = log_parts(x);
  if (floatBitsToUint(x) << 1 == 0) return -FLOAT_INFINITY;
  return sign_bit(x) ? FLOAT_NAN : is_finite(x) ? parts.x * of_two + parts.y * of_e : x;
}

float logarithm(float x) {
  return logarithm(x, LN_2, 1);
}

float log_one_plus(float x) {
  return x > -0.29 && x < 0.41 ? log_near_one(x) : logarithm(1 + x);
}

float power(float x, float y) {
  bool whole = floor(y) == y;
  bool odd = whole && abs(y) < 16777216 && (int(y) & 1) != 0;
  float base = abs(x);
  float result = 1;
  // Squaring is exact where the result can be.
  [[unroll]] for (int bit = 3; bit >= 0; --bit) {
    result *= result * ((int(min(abs(y), 15)) >> bit & 1) != 0 ? base : 1);
  }
  if (whole && abs(y) < 16 && (y >= 0 || result > 1e-37)) {
    if (y < 0) result = quotient(1, result);
  } else if (base == 0 || isinf(base) || isinf(y)) {
    result = base == 1 ? 1 : (base > 1) == (y > 0) ? FLOAT_INFINITY : 0;
  } else {
    // The exponent's whole part is kept apart, where its rounding would spoil the result.
    vec2 parts = log_parts(base);
    precise float large = high_half(y) * parts.x;
    precise float small = (y - high_half(y)) * parts.x + y * parts.y * LOG2_E;
    float n = roundEven(large + small);
    precise float rest = (large - n) + small;
    result = times_power_of_two(abs(n) < 250 ? exp2(rest) : 1, n);
  }
  if (y == 0 || x == 1) return 1;
  if (isnan(x) || isnan(y) || x < 0 && !whole && !isinf(x)) return FLOAT_NAN;
  return odd ? with_sign_of(result, x) : result;
}

// C's fmod, which is exact: the mantissas are divided as integers, a byte at a time.
float truncated_remainder(float a, float b) {
  if (!is_finite(a) || isnan(b) || b == 0) return FLOAT_NAN;
  if (abs(a) < abs(b)) return a;
  uvec2 bits = floatBitsToUint(abs(vec2(a, b)));
  uvec2 exponents = max(bits >> 23, 1u);
  uvec2 mantissas = bits - (exponents - 1 << 23);
  uint rest = mantissas.x % mantissas.y;
  [[dont_unroll]] for (int left = int(exponents.x - exponents.y); left > 0; left -= 8) {
    rest = (rest << min(left, 8)) % mantissas.y;
  }
  return with_sign_of(times_power_of_two(float(rest), float(exponents.y) - 150), a);
}

// The sine and the cosine. Multiplying the mantissa by those bits of 2 / pi that matter at its
// exponent gives the quadrant and the angle within it, however large x is (Payne and Hanek, 1983).
vec2 sine_and_cosine(float x) {
  uint bits = floatBitsToUint(abs(x));
  uint first = max(bits >> 23, 120u) - 120;
  uvec4 words = first < 32    ? uvec4(0, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u)
                : first < 64  ? uvec4(0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u, 0xF534DDC0u)
                : first < 96  ? uvec4(0x4E441529u, 0xFC2757D1u, 0xF534DDC0u, 0xDB629599u)
                : first < 128 ? uvec4(0xFC2757D1u, 0xF534DDC0u, 0xDB629599u, 0x3C439041u)
                              : uvec4(0xF534DDC0u, 0xDB629599u, 0x3C439041u, 0xFE5163ABu);
  uvec3 window = words.xyz << (first & 31u) | words.yzw >> 1 >> 31 - (first & 31u);
  uvec3 high;
  uvec3 low;
  umulExtended(window, uvec3(bits & 0x7FFFFFu | 0x800000u), high, low);
  uint carry;
  uint fine = uaddCarry(low.y, high.z, carry);
  uint coarse = low.x + high.y + carry + 0x20000000u;
  // The fraction's two words get one sign, so that they cannot cancel.
  int fraction = int(coarse & 0x3FFFFFFFu) - 0x20000000;
  float turns = fraction < 0 ? float(fraction + 1) - float(~fine) / 4294967296.0
                             : float(fraction) + float(fine) / 4294967296.0;
  bool small = abs(x) < PI / 4;
  uint quadrant = small ? 0 : coarse >> 30;
  float r = small ? abs(x) : turns * (PI / 2 / 1073741824.0);

  float t = r * r;
  float sine = r + r * t * (-1.0 / 6 + t * (1.0 / 120 + t * (-1.0 / 5040 + t / 362880)));
  float cosine = 1 + t * (-0.5 + t * (1.0 / 24 + t * (-1.0 / 720 + t / 40320)));
  vec2 both = (quadrant & 1u) != 0 ? vec2(cosine, -sine) : vec2(sine, cosine);
  if ((quadrant & 2u) != 0) both = -both;
  return is_finite(x) ? vec2(sign_bit(x) ? -both.x : both.x, both.y) : vec2(FLOAT_NAN);
}

// The polynomials here and in `complementary_erf` are least-squares fits at Chebyshev points.
float angle_of(float y, float x) {
  float least = min(abs(x), abs(y));
  float most = max(abs(x), abs(y));
  float r = most == 0 ? 0 : least == most ? 1 : quick_quotient(least, most);
  float t = r * r;
  float tail = -0.0804233412 + t * (0.0493853422 + t * (-0.0203646752 + t * 0.00396219612));
  float angle = r + r * t *
                        (-0.333333245 +
                         t * (0.199988106 + t * (-0.142590422 + t * (0.108774267 + t * tail))));
  if (abs(y) > abs(x)) angle = PI / 2 - angle;
  if (sign_bit(x)) angle = PI - angle;
  return isnan(x) || isnan(y) ? FLOAT_NAN : with_sign_of(angle, y);
}

float hyperbolic_tangent(float x) {
  return accurate_tanh(vec4(x)).x;
}

// Of a magnitude. Far out, where it is tiny, it is wrong by about x^2 ULP.
float complementary_erf(float x) {
  float t = 1 / (1 + 0.5 * x);
  float u = t - 0.5;
  float tail = 0.279047907 + u * (0.0822972873 + u * (-0.239966796 + u * 0.0779263224));
  float fit =
      -0.671793842 +
      u * (1.34528644 + u * (0.189312943 + u * (-0.375114967 + u * (-0.155587525 + u * tail))));
  return t * quick_exp(fit - x * x);
}

float error_function(float x) {
  float t = x * x;
  float series =
      1 +
      t * (-1.0 / 3 + t * (0.1 + t * (-1.0 / 42 + t * (1.0 / 216 + t * (-1.0 / 1320 + t / 9360)))));
  return abs(x) < 0.6 ? 1.1283791671 * x * series : with_sign_of(1 - complementary_erf(abs(x)), x);
}

// Winitzki's approximation, and two steps of Halley's method.
float inverse_erf(float y) {
  float a = abs(y);
  float log_rest = a < 0.5 ? log_one_plus(-a * a) : logarithm((1 - a) * (1 + a));
  float middle = 4.3307467508 + log_rest / 2;
  float ratio = -log_rest / 0.147;
  float x = sqrt(ratio / (sqrt(middle * middle + ratio) + middle));
  [[dont_unroll]] for (uint step = 0; step < 2; ++step) {
    float error = a < 0.5 ? error_function(x) - a : (1 - a) - complementary_erf(x);
    x -= error / (1.1283791671 * quick_exp(-x * x) + x * error);
  }
  return a <= 1 ? with_sign_of(a == 1 ? FLOAT_INFINITY : x, y) : FLOAT_NAN;
}
