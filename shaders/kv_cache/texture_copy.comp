// Copies tokens between a buffer and consecutive slots of a cache's image, bit for bit. The slots
// wrap round. A thread for each texel.
#include "texture_copy.h"
#include "texels.glsl"

PUSH_CONSTANTS(Parameters);

const uint ITEM_BYTES = TYPE == FLOAT32 ? 4 : 2;

uvec4 load_texel(Address address, uint items) {
  uvec4 texel = uvec4(0);
  if (WHOLE_QUADS) {
    texel = load_unit(address, 4 * ITEM_BYTES);
    return TYPE == FLOAT32 ? texel : texel.xxyy >> uvec4(0, 16, 0, 16) & 0xFFFFu;
  }
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    uint item = load_unit(address + min(i, items - 1) * p.strides[3], ITEM_BYTES).x;
    texel[i] = i < items ? item : 0;
  }
  return texel;
}

void store_texel(Address address, uint items, uvec4 texel) {
  if (WHOLE_QUADS) {
    store_unit(address, 4 * ITEM_BYTES, TYPE == FLOAT32 ? texel : as_words(texel).xyxy);
    return;
  }
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    if (i < items) store_unit(address + i * p.strides[3], ITEM_BYTES, uvec4(texel[i]));
  }
}

void main() {
  uint thread = group_index() * THREADS + gl_LocalInvocationIndex;
  if (thread >= p.threads) return;
  uint quads = ceil_div(p.dim, 4);
  uint quad = thread % quads;
  uint token = thread / quads % p.tokens;
  uint line = thread / quads / p.tokens;
  uint head = line % p.heads;
  uint sequence = line / p.heads;

  uint slot = p.first_slot + token;
  if (slot >= p.capacity) slot -= p.capacity;
  uint page = first_page(p.pages, p.first_sequence + sequence, head);
  ivec3 place = first_texel(p.pages, page, slot, quads) + ivec3(quad, 0, 0);
  Address address = p.buffer_address + sequence * p.strides[0] + token * p.strides[1] +
                    head * p.strides[2] + 4 * quad * p.strides[3];
  uint items = p.dim - 4 * quad;
  if (TO_TEXTURE) {
    if (VALUES) {
      imageStore(v_texture, place, load_texel(address, items));
    } else {
      imageStore(k_texture, place, load_texel(address, items));
    }
  } else if (VALUES) {
    store_texel(address, items, imageLoad(v_texture, place));
  } else {
    store_texel(address, items, imageLoad(k_texture, place));
  }
}
