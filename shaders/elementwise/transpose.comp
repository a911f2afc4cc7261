// Copies bits between two layouts that are contiguous along different dimensions: `to` along the
// first, and `from` along the second. A workgroup moves one tile of those two through shared
// memory, so that neighbouring threads touch neighbouring elements on both sides.
#include "../common/interface.h"

BEGIN_FAMILY(transpose);

const uint TILE_BITS = 11;
const uint MAX_DIMS = 4;

BEGIN_CONSTANTS;
CONSTANT(3, uint, BYTES, 2);  // or 4
END_CONSTANTS;

// Strides are in bytes.
struct Parameters {
  Address to;
  Address from;
  uint to_strides[MAX_DIMS];
  uint from_strides[MAX_DIMS];
  uint sizes[MAX_DIMS];
  uint width_bits;  // of a tile, along the first dimension
  uint tiles;
};
SHADER(transpose, Parameters);

END_FAMILY;

#ifndef __cplusplus
PUSH_CONSTANTS(Parameters);

const uint TILE = 1u << TILE_BITS;
const uint TURNS = TILE / THREADS;

shared uint staged[TILE + TILE / 32];

// A gap after every 32 words spreads a column over the banks.
uint padded(uint index) {
  return index + index / 32;
}

void main() {
  uint rest = group_index();
  if (rest >= p.tiles) return;
  uvec2 bits = uvec2(p.width_bits, TILE_BITS - p.width_bits);
  uvec2 offsets = uvec2(0);
  uvec2 left;
  [[unroll]] for (uint d = 0; d < MAX_DIMS; ++d) {
    uint shift = d < 2 ? bits[d % 2] : 0;
    uint count = (p.sizes[d] - 1 >> shift) + 1;
    uint first = rest % count << shift;
    rest /= count;
    offsets += first * uvec2(p.to_strides[d], p.from_strides[d]);
    if (d < 2) left[d % 2] = p.sizes[d] - first;
  }
  uvec2 masks = (uvec2(1) << bits) - 1;

  uint loaded[TURNS];
  [[unroll]] for (uint turn = 0; turn < TURNS; ++turn) {
    uint i = turn * THREADS + gl_LocalInvocationIndex;
    uvec2 place = min(uvec2(i >> bits.y, i & masks.y), left - 1);
    uint offset = offsets.y + place.x * p.from_strides[0] + place.y * BYTES;
    loaded[turn] = load_unit(p.from + offset, BYTES).x;
  }
  [[unroll]] for (uint turn = 0; turn < TURNS; ++turn)
    staged[padded(turn * THREADS + gl_LocalInvocationIndex)] = loaded[turn];
  barrier();
  [[unroll]] for (uint turn = 0; turn < TURNS; ++turn) {
    uint i = turn * THREADS + gl_LocalInvocationIndex;
    uvec2 place = uvec2(i & masks.x, i >> bits.x);
    uint offset = offsets.x + place.x * BYTES + place.y * p.to_strides[1];
    uint value = staged[padded(place.x << bits.y | place.y)];
    if (all(lessThan(place, left))) store_unit(p.to + offset, BYTES, uvec4(value));
  }
}
#endif
