// What the kernels for a few queries share.
//
// `splits` workgroups take turns over a query's keys, a step each, so that neighbours read
// neighbouring memory. A second dispatch, which has `sharers`, merges their parts. That is the same
// kernel, so that a growing cache never needs another pipeline.
#include "keys.glsl"

const uint HEAD_QUADS = (V_DIM + 3) / 4;

struct Part {
  vec4 total;  // a quad of the weighted values
  float top;
  float sum;
};

// A sequence, a query head and a query.
uint64_t row_index(uvec3 row) {
  return uint64_t(row.x * p.query_heads + row.y) * p.own_rows + row.z;
}

// `statistics` holds each split's quads, and then its maximum and sum.
Address part_address(uvec3 row, uint split, uint quad) {
  return p.statistics + ((row_index(row) * p.splits + split) * (HEAD_QUADS + 1) + quad) * 16;
}

// The kernel on matrices fills NVIDIA's registers, and with the other form of this and of
// merge.glsl it is a third slower.
#ifdef Element
void store_part(uvec3 row, uint split, uint quad, Part part) {
  if (p.splits > 1 && p.sharers == 0) {
    Vector(part_address(row, split, quad)).value = floatBitsToUint(part.total);
    if (quad == 0)
      Pair(part_address(row, split, HEAD_QUADS)).value = floatBitsToUint(vec2(part.top, part.sum));
    return;
  }
  if (SINK_TYPE != ABSENT) part.sum += sink_weight(row.y, part.top);
  store_quad(row_of(p.problem.results[1], row.x, row.y, row.z), quad, 4 * HEAD_QUADS,
             part.total * normalizer(part.sum));
  if (quad == 0) store_log_sum_exp(row_index(row), row.y, part.top, part.sum);
}
#else
// With MERGES, one workgroup reads what another of the same dispatch has written.
layout(buffer_reference, buffer_reference_align = 16) coherent buffer Handed {
  vec4 value;
};

void store_whole(uvec3 row, uint quad, Part part) {
  if (SINK_TYPE != ABSENT) part.sum += sink_weight(row.y, part.top);
  store_quad(row_of(p.problem.results[1], row.x, row.y, row.z), quad, 4 * HEAD_QUADS,
             part.total * normalizer(part.sum));
  if (quad == 0) store_log_sum_exp(row_index(row), row.y, part.top, part.sum);
}

void store_part(uvec3 row, uint split, uint quad, Part part) {
  if (p.splits > 1) {
    Handed(part_address(row, split, quad)).value = part.total;
    if (quad == 0)
      Handed(part_address(row, split, HEAD_QUADS)).value = vec4(part.top, part.sum, 0, 0);
  } else {
    store_whole(row, quad, part);
  }
}
#endif
