// Copies the keys and values that a dispatch sees into dense matrices of TYPE, padded with zeros,
// for the matrix kernels. That undoes the ring, the layout and the int8 codes.
//
// A matrix product would spread a NaN or an infinity in a value to tokens that do not see it, since
// 0 times either is NaN. So such a value becomes 0, and its key NaN, which a mask can hide.
//
// A thread for each vector of a head, and so a few keys for each workgroup.
#include "attention.glsl"

const uint KEY_THREADS = (K_PADDED > V_PADDED ? K_PADDED : V_PADDED) / CACHE_ITEMS;
const uint GROUP_KEYS = THREADS / KEY_THREADS;
const uint VECTORS = CACHE_ITEMS / 8;  // of TYPE, for one of the cache

shared bool spoiled[GROUP_KEYS + 1];

void load(out uvec4 vectors[VECTORS], Heads cache, Heads scales, uint slot, uint item, uint dim,
          bool wanted) {
  uvec4 bits = uvec4(0);
  if (wanted && item < dim)
    bits = load_items(cache.address + slot * cache.token, cache.item, CACHE_BYTES, item, dim);
  vectors[0] = bits;
  if (CACHE_TYPE != INT8) return;
  float scale = 0;
  if (wanted) scale = Float(scales.address + slot * scales.token).value;
  [[unroll]] for (uint q = 0; q < CACHE_QUADS; ++q)
    set_quad(vectors[q / 2], q % 2, cache_quad(bits, q) * scale);
}

bool is_finite(uvec4 vector) {
  uint exponents = TYPE == FLOAT16 ? 0x7C007C00u : 0x7F807F80u;
  // Adding one to an exponent of all ones carries into the sign.
  uvec4 carries = (vector & exponents) + (exponents & ~(exponents << 1));
  return ((carries.x | carries.y | carries.z | carries.w) & 0x80008000u) == 0;
}

void main() {
  uint head = group_index() % p.heads;
  uint bundles = ceil_div(p.gathered, GROUP_KEYS);
  uint sequence = group_index() / p.heads / bundles;
  if (sequence >= p.sequences) return;
  uint first_key = group_index() / p.heads % bundles * GROUP_KEYS;
  Band band = band_of(sequence);
  uint end = keys_of(band, p.tokens - 1).y;
  uint padded_end = ceil_div(end, TILE_KEYS) * TILE_KEYS;
  if (first_key >= padded_end) return;

  uint own = gl_LocalInvocationIndex / KEY_THREADS;
  uint key = first_key + own;
  uint item = gl_LocalInvocationIndex % KEY_THREADS * CACHE_ITEMS;
  uint slot = slot_of(band, min(key, end - 1), p.problem.capacity);
  if (item == 0) spoiled[own] = false;
  barrier();
  uvec4 k[VECTORS], v[VECTORS];
  load(k, cache_head(p.problem.k, sequence, head), cache_head(p.problem.k_scales, sequence, head),
       slot, item, K_DIM, key < end);
  load(v, cache_head(p.problem.v, sequence, head), cache_head(p.problem.v_scales, sequence, head),
       slot, item, V_DIM, key < end);
  [[unroll]] for (uint i = 0; i < VECTORS; ++i) {
    if (is_finite(v[i])) continue;
    spoiled[own] = true;
    v[i] = uvec4(0);
  }
  barrier();
  if (own >= GROUP_KEYS || key >= padded_end) return;
  uint64_t row = (uint64_t(sequence) * p.heads + head) * p.gathered + key;
  [[unroll]] for (uint i = 0; i < VECTORS; ++i, item += 8) {
    if (item < K_PADDED)
      Vector(p.k_gathered + (row * K_PADDED + item) * 2).value =
          spoiled[own] ? uvec4(0x7FFF7FFFu) : k[i];
    if (item < V_PADDED) Vector(p.v_gathered + (row * V_PADDED + item) * 2).value = v[i];
  }
}
