// Copies the keys and values that a dispatch sees into dense rows of TYPE, for the tiled kernels.
// TYPE is KEY_TYPE, unless that is int8. The rows are padded to whole vectors of the source.
//
// A matrix product would spread a NaN or an infinity in a value to tokens that do not see it, since
// 0 times either is NaN. So such a value becomes 0, and its key NaN, which a mask can hide.
//
// LANES threads take a vector each of a key and of its value. Grid: [sequence, some keys, head].
#include "keys.glsl"

const uint GROUP_KEYS = THREADS / LANES;
const uint VECTORS = KEY_ITEMS / VECTOR_ITEMS;  // of TYPE, for one of the source

shared bool spoiled[GROUP_KEYS + 1];

void load(out uvec4 vectors[VECTORS], uint operand, uint key, uint item) {
  uint dim = operand == 0 ? K_DIM : V_DIM;
  uvec4 bits = load_key_vector(operand, key, item < dim ? item : 0);
  vectors[0] = bits;
  float scale = load_key_scale(operand, key);
  [[unroll]] for (uint q = 0; CODES && q < KEY_QUADS; ++q)
    set_quad(vectors[q / VECTOR_QUADS], q % VECTOR_QUADS, key_quad(bits, q) * scale);
}

bool is_finite(uvec4 vector) {
  uint exponents = TYPE == FLOAT32 ? 0x7F800000u : TYPE == FLOAT16 ? 0x7C007C00u : 0x7F807F80u;
  // Adding one to an exponent of all ones carries into the sign.
  uvec4 carries = (vector & exponents) + (exponents & ~(exponents << 1));
  return ((carries.x | carries.y | carries.z | carries.w) & 0x80008000u) == 0;
}

void main() {
  uint index;
  if (!find_index(index)) return;
  uint heads = p.query_heads / p.group;
  uint bundles = ceil_div(p.other_rows, GROUP_KEYS);
  uint head = index % heads;
  uint sequence = index / heads / bundles;
  uint first_key = index / heads % bundles * GROUP_KEYS;
  find_keys(sequence, head);
  uint end = keys_of(p.own_rows - 1).y;
  if (first_key >= end) return;

  uint own = gl_LocalInvocationIndex / LANES;
  uint key = first_key + own;
  uint item = gl_LocalInvocationIndex % LANES * KEY_ITEMS;
  if (item == 0) spoiled[own] = false;
  barrier();
  uvec4 k[VECTORS], v[VECTORS];
  load(k, 0, min(key, end - 1), item);
  load(v, 1, min(key, end - 1), item);
  [[unroll]] for (uint i = 0; i < VECTORS; ++i) {
    if (is_finite(v[i])) continue;
    spoiled[own] = true;
    v[i] = uvec4(0);
  }
  barrier();
  if (own >= GROUP_KEYS || key >= end) return;
  Address k_row = row_of(p.problem.cache.gathered[0], sequence, head, key) + item * ITEM_BYTES;
  Address v_row = row_of(p.problem.cache.gathered[1], sequence, head, key) + item * ITEM_BYTES;
  [[unroll]] for (uint i = 0; i < VECTORS; ++i) {
    if (item < K_DIM) Vector(k_row + 16 * i).value = spoiled[own] ? uvec4(0x7FFF7FFFu) : k[i];
    if (item < V_DIM) Vector(v_row + 16 * i).value = v[i];
  }
}
