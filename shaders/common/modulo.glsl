// x % divisor, for a divisor below 2^31. Compilers emulate 64-bit division in so much code that it
// spills registers, even where it never runs.
uint modulo(uint64_t x, uint divisor) {
  uvec2 words = unpackUint2x32(x);
  if (words.y == 0) return words.x % divisor;
  uint rest = words.y % divisor;
  [[dont_unroll]] for (int bit = 31; bit >= 0; --bit) {
    rest = 2 * rest + (words.x >> bit & 1u);
    if (rest >= divisor) rest -= divisor;
  }
  return rest;
}
