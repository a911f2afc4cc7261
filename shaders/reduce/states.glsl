// What a reduction keeps of some elements, in four words:
//   a real in x, or an integer in x and y; then an extreme's place in its split, and that split
//   for a variance: the mean, the sum of squared deviations and the count
// It needs ops.h and floats.glsl.

struct Reduction {
  uint op;
  bool is_real;
  bool has_place;
};

#define MOMENTS(op) (op == VARIANCE || op == DEVIATION)
#define LARGEST(op) (op == MAXIMUM || op == LARGEST_MAGNITUDE)
#define EXTREME(op) (LARGEST(op) || op == MINIMUM || op == LEAST_MAGNITUDE)

#define REAL_IN(state) uintBitsToFloat(state.x)
#define INTEGER_IN(state) int64_t(packUint2x32(state.xy))

uvec2 words_of(float x) {
  return uvec2(floatBitsToUint(x), 0);
}

uvec2 words_of(int64_t x) {
  return unpackUint2x32(uint64_t(x));
}

uvec4 moments_of(float x) {
  return floatBitsToUint(vec4(x, x - x, 1, 0));
}

uvec4 empty_state(Reduction kind) {
  if (kind.op == LARGEST_MAGNITUDE) return uvec4(0);
  if (kind.op == PRODUCT || kind.op == ALL)
    return uvec4(kind.is_real ? floatBitsToUint(1.0) : 1, 0, 0, 0);
  if (!EXTREME(kind.op)) return uvec4(0);
  // Word by word: Mesa gets a choice between constant vectors wrong as it specializes.
  bool largest = LARGEST(kind.op);
  uint real = floatBitsToUint(largest ? -FLOAT_INFINITY : FLOAT_INFINITY);
  uvec2 integer = uvec2(largest ? 0 : ~0u, largest ? 0x80000000u : 0x7FFFFFFFu);
  return uvec4(kind.is_real ? real : integer.x, kind.is_real ? 0 : integer.y, ~0u, ~0u);
}

// NaN beats every number, and the earlier of two equal elements wins.
bool beats(Reduction kind, uvec4 a, uvec4 b) {
  bool earlier = kind.has_place && (a.w < b.w || a.w == b.w && a.z < b.z);
  bool largest = LARGEST(kind.op);
  if (!kind.is_real) {
    int64_t x = INTEGER_IN(a);
    int64_t y = INTEGER_IN(b);
    return (largest ? x > y : x < y) || x == y && earlier;
  }
  float x = REAL_IN(a);
  float y = REAL_IN(b);
  // Named first, since || would otherwise branch for every element.
  bool is_beyond = largest ? x > y : x < y;
  if (!kind.has_place) return isnan(x) || is_beyond;
  return isnan(x) ? earlier || !isnan(y) : is_beyond || x == y && earlier;
}

uvec4 combine(Reduction kind, uvec4 a, uvec4 b) {
  if (kind.op == ANY) return uvec4(a.x | b.x, 0, 0, 0);
  if (kind.op == ALL) return uvec4(a.x & b.x, 0, 0, 0);
  if (EXTREME(kind.op)) return beats(kind, b, a) ? b : a;
  if (MOMENTS(kind.op)) {
    // Chan, Golub and LeVeque's update, which subtracts no large sums from each other.
    vec3 x = uintBitsToFloat(a.xyz);
    vec3 y = uintBitsToFloat(b.xyz);
    float share = y.z / max(x.z + y.z, 1);
    float gap = y.x - x.x;
    vec3 both = vec3(x.x + gap * share, x.y + y.y + gap * share * gap * x.z, x.z + y.z);
    return x.z == 0 ? b : y.z == 0 ? a : uvec4(floatBitsToUint(both), 0);
  }
  bool multiplies = kind.op == PRODUCT;
  if (kind.is_real)
    return uvec4(words_of(multiplies ? REAL_IN(a) * REAL_IN(b) : REAL_IN(a) + REAL_IN(b)), 0, 0);
  int64_t x = INTEGER_IN(a);
  int64_t y = INTEGER_IN(b);
  return uvec4(words_of(multiplies ? x * y : x + y), 0, 0);
}
