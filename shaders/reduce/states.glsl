// What a reduction keeps of some elements, in four words:
//   a real in x, or an integer in x and y; then an extreme's place in its split, and that split
//   for a variance: the mean, the sum of squared deviations and the count

#define COUNTS (OP == ANY || OP == ALL || OP == COUNT_NONZERO)
#define MOMENTS (OP == VARIANCE || OP == DEVIATION)
#define LARGEST (OP == MAXIMUM || OP == LARGEST_MAGNITUDE)
#define EXTREME (LARGEST || OP == MINIMUM || OP == LEAST_MAGNITUDE)

// Not a constant, since glslang miscompiles the negation of one with nested conditions.
bool is_real() {
  if (COUNTS) return false;
  return IS_REAL(INPUT) || IS_REAL(TYPE);
}

#define REAL_IN(state) uintBitsToFloat(state.x)
#define INTEGER_IN(state) int64_t(packUint2x32(state.xy))

uvec2 words_of(float x) {
  return uvec2(floatBitsToUint(x), 0);
}

uvec2 words_of(int64_t x) {
  return unpackUint2x32(uint64_t(x));
}

uvec4 empty_state() {
  if (OP == LARGEST_MAGNITUDE) return uvec4(0);
  if (OP == PRODUCT || OP == ALL) return uvec4(is_real() ? words_of(1.0) : words_of(1l), 0, 0);
  if (!EXTREME) return uvec4(0);
  // Word by word: Mesa gets a choice between constant vectors wrong as it specializes.
  uvec2 integer = uvec2(LARGEST ? 0 : ~0u, LARGEST ? 0x80000000u : 0x7FFFFFFFu);
  return uvec4(is_real() ? words_of(LARGEST ? -FLOAT_INFINITY : FLOAT_INFINITY) : integer, ~0u,
               ~0u);
}

uvec4 state_of(uvec2 bits, uint place, uint split) {
  if (COUNTS) {
    uvec2 truth = IS_REAL(INPUT) ? bits_of(BOOL, as_real(INPUT, bits)) : uvec2(bits != uvec2(0), 0);
    return uvec4(truth, 0, 0);
  }
  if (!is_real()) return uvec4(words_of(as_integer(INPUT, bits)), place, split);
  float x = as_real(INPUT, bits);
  if (MOMENTS) return floatBitsToUint(vec4(x, x - x, 1, 0));
  if (OP == NAN_SUM && isnan(x)) x = 0;
  if (OP >= ONE_NORM)
    x = OP == TWO_NORM ? x * x : OP == POWER_NORM ? power(abs(x), p.exponent) : abs(x);
  return uvec4(words_of(x), place, split);
}

// NaN beats every number, and the earlier of two equal elements wins.
bool beats(uvec4 a, uvec4 b) {
  bool earlier = SECOND && (a.w < b.w || a.w == b.w && a.z < b.z);
  if (!is_real()) {
    int64_t x = INTEGER_IN(a);
    int64_t y = INTEGER_IN(b);
    return (LARGEST ? x > y : x < y) || x == y && earlier;
  }
  float x = REAL_IN(a);
  float y = REAL_IN(b);
  if (!SECOND) return isnan(x) || (LARGEST ? x > y : x < y);
  return isnan(x) ? earlier || !isnan(y) : (LARGEST ? x > y : x < y) || x == y && earlier;
}

uvec4 combine(uvec4 a, uvec4 b) {
  if (OP == ANY || OP == ALL) return uvec4(OP == ANY ? a.x | b.x : a.x & b.x, 0, 0, 0);
  if (EXTREME) return beats(b, a) ? b : a;
  if (MOMENTS) {
    // Chan, Golub and LeVeque's update, which subtracts no large sums from each other.
    vec3 x = uintBitsToFloat(a.xyz);
    vec3 y = uintBitsToFloat(b.xyz);
    float share = y.z / max(x.z + y.z, 1);
    float gap = y.x - x.x;
    vec3 both = vec3(x.x + gap * share, x.y + y.y + gap * share * gap * x.z, x.z + y.z);
    return x.z == 0 ? b : y.z == 0 ? a : uvec4(floatBitsToUint(both), 0);
  }
  if (OP == PRODUCT) {
    return uvec4(
        is_real() ? words_of(REAL_IN(a) * REAL_IN(b)) : words_of(INTEGER_IN(a) * INTEGER_IN(b)), 0,
        0);
  }
  return uvec4(
      is_real() ? words_of(REAL_IN(a) + REAL_IN(b)) : words_of(INTEGER_IN(a) + INTEGER_IN(b)), 0,
      0);
}

void store_result(uint index, uvec4 state) {
  float x = uintBitsToFloat(MOMENTS ? state.y : state.x);
  if (MOMENTS || OP == SUM) x = quotient(x, p.divisor);
  if (OP == DEVIATION || OP == TWO_NORM) x = square_root(x);
  if (OP == POWER_NORM) x = power(x, quotient(1, p.exponent));
  store_item(TYPE, at(p.result, index, BYTES_OF(TYPE)),
             is_real() ? bits_of(TYPE, x) : bits_of(TYPE, INTEGER_IN(state)));
  if (!SECOND) return;
  if (MOMENTS) {
    float mean = state.z == 0 ? FLOAT_NAN : REAL_IN(state);
    store_item(TYPE, at(p.second, index, BYTES_OF(TYPE)), bits_of(TYPE, mean));
  } else {
    Long(at(p.second, index, 8)).value = int64_t(state.w) * p.span + state.z;
  }
}
