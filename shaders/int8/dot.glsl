// The dot product of 16 codes with 16 codes: four instructions if PACKED_DOT is defined.
#ifdef PACKED_DOT
// OpSDot; format 0 is four bytes in a word.
// clang-format off
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(int a, int b, spirv_literal int format);
// clang-format on

int dot_of_words(uint a, uint b) {
  return packed_dot(int(a), int(b), 0);
}
#else
int dot_of_words(uint a, uint b) {
  const ivec4 TO_TOP = ivec4(24, 16, 8, 0);
  ivec4 products = (ivec4(a) << TO_TOP >> 24) * (ivec4(b) << TO_TOP >> 24);
  return products.x + products.y + products.z + products.w;
}
#endif

const uvec4 ONES = uvec4(0x01010101u);

int add_dot(int sum, uvec4 a, uvec4 b) {
  [[unroll]] for (uint i = 0; i < 4; ++i)
    sum += dot_of_words(a[i], b[i]);
  return sum;
}
