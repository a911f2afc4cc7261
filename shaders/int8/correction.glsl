// One result of int8_linear. `x` and `w` are a row's and a column's scale, offset and sum of codes,
// and then the column's bias. See linear.glsl.
float corrected(vec4 x, vec4 w, int product, uint k) {
  if (!TRUSTED_ROUNDING) {
    // `precise` does not cover fma, whose sums Mesa would order differently in each kernel.
    precise float y =
        x.y * w.y * float(k) + w.w + x.y * w.x * w.z + x.x * w.y * x.z + x.x * w.x * float(product);
    return y;
  }
  precise float y = fma(x.y * w.y, float(k), w.w);
  y = fma(x.y * w.x, w.z, y);
  y = fma(x.x * w.y, x.z, y);
  y = fma(x.x * w.x, float(product), y);
  return y;
}
