// See texels.h.
layout(binding = 0, TEXELS) uniform uimage3D k_texture;
layout(binding = 1, TEXELS) uniform uimage3D v_texture;

uint first_page(Pages pages, uint sequence, uint head) {
  return sequence * pages.of_sequence + head * pages.of_head;
}

// The first texel of a head that has `quads` of them.
ivec3 first_texel(Pages pages, uint head_page, uint slot, uint quads) {
  uint page = head_page + (slot >> pages.position_bits);
  return ivec3((page & (1u << pages.abreast_bits) - 1) * quads,
               slot & (1u << pages.position_bits) - 1, page >> pages.abreast_bits);
}

// Four 16-bit elements, as they lie in a buffer.
uvec2 as_words(uvec4 texel) {
  return texel.xz | texel.yw << 16;
}
