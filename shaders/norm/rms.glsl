// The arithmetic of an RMS norm, for the kernels that must agree on its bits. Left to itself, a
// compiler groups and fuses it differently in each. It needs row_items.glsl.

float add_squares(float sum, Items x) {
  [[unroll]] for (uint i = 0; i < VECTOR_ITEMS; ++i)
    sum = fma(x[i / 4][i % 4], x[i / 4][i % 4], sum);
  return sum;
}

float rms_scale(float squares, uint width, float epsilon) {
  precise float mean = squares / float(width) + epsilon;
  return inversesqrt(mean);
}

vec4 rms_weighted(vec4 x, float scale, vec4 weights) {
  if (COSTLY_PRECISE) return x * scale * weights;
  precise vec4 y = x * scale * weights;
  return y;
}
