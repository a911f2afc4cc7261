// Numbers of several distributions, from random words. It needs functions.glsl.
#include "../common/philox.glsl"

// The high half of the product, which scales random bits to a range. 0 stands for 2^64.
uint64_t scaled_to_range(uvec2 bits, uint64_t count) {
  uvec2 range = unpackUint2x32(count);
  uint64_t low = uint64_t(bits.x) * range.y + (uint64_t(bits.x) * range.x >> 32);
  uint64_t middle = uint64_t(bits.y) * range.x + uint(low);
  return count == 0 ? packUint2x32(bits)
                    : uint64_t(bits.y) * range.y + (low >> 32) + (middle >> 32);
}

// Minus the logarithm of a uniform number, which is neither zero nor infinite.
float waiting_time(uint word) {
  return -logarithm(min((float(word) + 0.5) / 4294967296.0, 0.99999994));
}

// One of four. Box and Muller's transform makes a pair of each two words.
float normal(uvec4 words, uint i, float deviation) {
  vec2 circle = sine_and_cosine(2 * PI * unit_interval(words)[i | 1u]);
  return deviation * sqrt(2 * waiting_time(words[i & 2u])) * circle[i & 1u];
}
