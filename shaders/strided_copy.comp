// Copies bits between two layouts of up to four dimensions, innermost first. A thread moves four
// units, all in flight at once. Addresses and strides are multiples of UNIT_BYTES.
#version 460
#include "common/base.glsl"

layout(constant_id = 1) const uint UNIT_BYTES = 16;
layout(constant_id = 2) const uint DIMS = 1;
const uint PER_THREAD = 4;

layout(push_constant) uniform Parameters {
  Address to;
  Address from;
  uint64_t to_strides[4];
  uint64_t from_strides[4];
  uint sizes[4];
  uint units;
} p;

void main() {
  uint first = group_index() * THREADS * PER_THREAD + gl_LocalInvocationIndex;
  uvec4 bits[PER_THREAD];
  Address to[PER_THREAD];
  [[unroll]] for (uint i = 0; i < PER_THREAD; ++i) {
    uint rest = first + i * THREADS;
    if (rest >= p.units) continue;
    Address from = p.from;
    to[i] = p.to;
    [[unroll]] for (uint d = 0; d < DIMS; ++d) {
      uint outer = d + 1 < DIMS ? rest / p.sizes[d] : 0;
      uint index = rest - outer * p.sizes[d];
      from += index * p.from_strides[d];
      to[i] += index * p.to_strides[d];
      rest = outer;
    }
    bits[i] = load_unit(from, UNIT_BYTES);
  }
  [[unroll]] for (uint i = 0; i < PER_THREAD; ++i) {
    if (first + i * THREADS < p.units) store_unit(to[i], UNIT_BYTES, bits[i]);
  }
}
