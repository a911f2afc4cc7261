// Finishes a product whose k was split: adds the splits' sums in order, and stores them as
// result.glsl does. `a` holds them in float32 as [batch, split, m, a_line], with `a_line` a
// multiple of four. A thread for each four columns.
#include "result.glsl"

void main() {
  const uint TOGETHER = 4;
  uint quad = group_index() * THREADS + gl_LocalInvocationIndex;
  uint splits = count_splits();
  uint row_quads = p.a_line / 4;
  uint split_quads = p.m * row_quads;
  uint batch = quad / split_quads;
  if (batch >= p.batches) return;
  quad -= batch * split_quads;

  Address first = at(p.a, batch * splits * split_quads + quad, 16);
  vec4 sum = vec4(0);
  for (uint split = 0; split < splits; split += TOGETHER) {
    [[unroll]] for (uint i = 0; i < TOGETHER; ++i) {
      uvec4 bits = Vector(at(first, min(split + i, splits - 1) * split_quads, 16)).value;
      sum += split + i < splits ? uintBitsToFloat(bits) : vec4(0);
    }
  }

  Target target = target_at(batch, 0, 0, p.m, p.n);
  uint row = quad / row_quads;
  uint column = (quad - row * row_quads) * 4;
  if (is_plain(target)) {
    store_plain(target, row, column, sum, scaled_addend(target, 0, column));
  } else {
    store_checked(target, row, column, sum);
  }
}
