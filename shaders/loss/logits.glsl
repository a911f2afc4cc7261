// The arithmetic on logits that all the loss kernels share. The including kernel's push constants
// `p` have a `row` with `softcap` and `logit_scale`.
#include "../common/floats.glsl"
#include "../common/rows.glsl"

#define THREAD gl_LocalInvocationIndex

// `precise` keeps these products out of fused multiply-adds, so that x - max(x) can be exactly 0.
vec4 scaled(vec4 logits) {
  precise vec4 x = SCALED ? logits * p.row.logit_scale : logits;
  return x;
}

// `slope` is the derivative. A masked class passes through as -inf.
vec4 capped(vec4 x, out vec4 slope) {
  slope = vec4(1);
  if (!CAPPED) return x;
  vec4 t = accurate_tanh(x * (1 / p.row.softcap));
  bvec4 masked = equal(x, vec4(-FLOAT_INFINITY));
  slope = mix(1 - t * t, slope, masked);
  precise vec4 bounded = t * p.row.softcap;
  return mix(bounded, x, masked);
}

// Orders as torch.argmax does: the zeros are equal, and NaN is above all.
uint order_key(float x) {
  uint bits = floatBitsToUint(x);
  uint magnitude = bits & 0x7FFFFFFFu;
  if (magnitude > 0x7F800000u) return 0xFFC00000u;
  return bits == magnitude ? 0x80000000u + magnitude : 0x80000000u - magnitude;
}

// Drivers' log has an absolute error near 1, which would swamp the loss of a confident row.
float accurate_log(float x) {
  if (!(x < 1.5 && x > 0.5)) return log(x);
  float z = (x - 1) / (x + 1);
  float s = z * z;
  return 2 * z * (1 + s * (1.0 / 3 + s * (1.0 / 5 + s * (1.0 / 7 + s * (1.0 / 9)))));
}
