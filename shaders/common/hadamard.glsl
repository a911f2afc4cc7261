// The Walsh-Hadamard transform of blocks of ROTATION elements, a power of four. The workgroup's
// threads hold consecutive vectors, and each pass mixes four quads through shared memory. It needs
// row_items.glsl.
shared vec4 mixed[ROTATION > 4 ? THREADS * VECTOR_QUADS : 1];

// Neighbouring threads' quads lie in different banks.
vec4 mixed_quad(uint quad) {
  return mixed[quad % VECTOR_QUADS * THREADS + quad / VECTOR_QUADS];
}

// All of the workgroup must call it.
Items rotated(Items x, uint thread) {
  FOR_QUADS(q) {
    // Scaling first keeps the sums from overflowing where the result would not.
    vec4 y = x[q] / float(1u << findMSB(ROTATION) / 2);
    y = y.xxzz + y.yyww * vec4(1, -1, 1, -1);
    x[q] = y.xyxy + y.zwzw * vec4(1, 1, -1, -1);
  }
  [[unroll]] for (uint gap = 1; gap < ROTATION / 4; gap *= 4) {
    barrier();
    FOR_QUADS(q) mixed[q * THREADS + thread] = x[q];
    barrier();
    FOR_QUADS(q) {
      uint own = thread * VECTOR_QUADS + q;
      uint first = own & ~(3 * gap);
      vec2 signs = 1 - 2 * vec2(own / gap % 2, own / gap / 2 % 2);
      x[q] = (mixed_quad(first) + signs.x * mixed_quad(first + gap)) +
             signs.y * (mixed_quad(first + 2 * gap) + signs.x * mixed_quad(first + 3 * gap));
    }
  }
  return x;
}
