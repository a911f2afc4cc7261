// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): four random words for each `index`. The
// seed and the offset come from csrc/device/generator.h.
uvec4 philox(uint64_t seed, uint64_t offset, uint64_t index) {
  uvec2 key = unpackUint2x32(seed);
  uvec4 words = uvec4(unpackUint2x32(index), unpackUint2x32(offset));
  [[unroll]] for (uint round = 0; round < 10; ++round) {
    uvec2 high;
    uvec2 low;
    umulExtended(uvec2(0xD2511F53u, 0xCD9E8D57u), words.xz, high, low);
    words = uvec4(high.y ^ words.y ^ key.x, low.y, high.x ^ words.w ^ key.y, low.x);
    key += uvec2(0x9E3779B9u, 0xBB67AE85u);
  }
  return words;
}

// In [0, 1), on a grid of 2^-24.
vec4 unit_interval(uvec4 words) {
  return vec4(words >> 8) * (1.0 / 16777216);
}
