// The source of keys and values: dense rows, a ring or pages of them, int8 codes with scales, or
// textures. Operand 0 is the keys, and 1 the values.
#include "problem.glsl"

const bool CODES = KEY_TYPE == INT8;
const uint KEY_BYTES = CODES ? 1 : KEY_TYPE == FLOAT32 ? 4 : 2;
const uint KEY_ITEMS = 16 / KEY_BYTES;  // in a vector
const uint KEY_QUADS = KEY_ITEMS / 4;

// Of one head of one sequence.
Heads sources[2];
Heads source_scales[2];
uint capacity;
BlockTable table;

#ifdef TEXELS
#include "../kv_cache/texels.glsl"

Pages pages;
uint head_page;

uvec4 load_texel(uint operand, ivec3 place) {
  if (operand == 1) return imageLoad(v_texture, place);
  return imageLoad(k_texture, place);
}
#endif

// A workgroup checks its sequence's blocks once, so that a load need only stay within the cache.
void find_blocks(uint sequence) {
  table = p.problem.cache.table;
  table.address = at(table.address, sequence * table.pages, 4);
  uint keys = keys_of(p.own_rows - 1).y;
  uint first = band.slot / max(PAGE, 1);
  uint end = keys == 0 ? 0 : ceil_div(band.slot + keys, max(PAGE, 1));
  [[dont_unroll]] for (uint page = first + gl_LocalInvocationIndex; page < end; page += THREADS)
    check_block(table, block_of(table, 0, page < table.pages ? page : page - table.pages));
}

void find_keys(uint sequence, uint head) {
  uint own = CACHED ? p.problem.cache.first_sequence + sequence : sequence;
  uint plane = PAGE == 0 ? own : 0;
  [[unroll]] for (uint i = 0; i < 2; ++i) {
    sources[i] = p.problem.other[i];
    sources[i].address = row_of(sources[i], plane, head, 0);
    if (CODES) source_scales[i] = p.problem.cache.scales[i];
    if (CODES) source_scales[i].address = row_of(source_scales[i], plane, head, 0);
  }
  if (CACHED) capacity = p.problem.cache.capacity;
#ifdef TEXELS
  pages = p.problem.cache.pages;
  head_page = first_page(pages, own, head);
#endif
  find_band(sequence);
  if (PAGE != 0) find_blocks(own);
}

uint slot_of(uint key) {
  uint slot = band.slot + key;
  return CACHED && slot >= capacity ? slot - capacity : slot;
}

// Where registers are short, the host gives only strides that fit 32 bits.
Address source_row(Heads heads, uint key) {
  uint slot = slot_of(key);
  if (PAGE != 0) {
    heads.address +=
        min(block_of(table, 0, slot / max(PAGE, 1)), table.blocks - 1) * heads.sequence;
    slot %= max(PAGE, 1);
  }
#ifdef Element
  return at(heads.address, slot, uint(heads.row));
#else
  return heads.address + slot * heads.row;
#endif
}

// The vector that starts at item `first` of a head, with zeros past its end. `first` is inside it.
uvec4 load_key_vector(uint operand, uint key, uint first) {
  uint dim = operand == 0 ? K_DIM : V_DIM;
#ifdef TEXELS
  ivec3 place = first_texel(pages, head_page, slot_of(key), (dim + 3) / 4) + ivec3(first / 4, 0, 0);
  uvec4 texel = load_texel(operand, place);
  if (KEY_TYPE == FLOAT32) return texel;
  bool has_second = first + 4 < dim;
  uvec4 second = load_texel(operand, place + ivec3(has_second, 0, 0));
  return uvec4(as_words(texel), has_second ? as_words(second) : uvec2(0));
#else
  Address head = source_row(sources[operand], key);
  if (WHOLE_VECTORS) return Vector(head + first * KEY_BYTES).value;
  uvec4 words = uvec4(0);
  [[unroll]] for (uint i = 0; i < KEY_ITEMS; ++i) {
    uint item = load_unit(head + min(first + i, dim - 1) * sources[operand].item, KEY_BYTES).x;
    if (first + i < dim) words[i * KEY_BYTES / 4] |= item << (i * KEY_BYTES % 4 * 8);
  }
  return words;
#endif
}

// What `key_quad` is still to be multiplied by.
float load_key_scale(uint operand, uint key) {
  return CODES ? Float(source_row(source_scales[operand], key)).value : 1;
}

vec4 key_quad(uvec4 vector, uint quad) {
  if (CODES) return vec4(ivec4(vector[quad]) << ivec4(24, 16, 8, 0) >> 24);
  return get_quad(KEY_TYPE, vector, quad);
}
