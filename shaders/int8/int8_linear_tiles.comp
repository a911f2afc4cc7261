// int8_linear without cooperative matrices. See linear.glsl.
//
// A workgroup multiplies one tile of each operand at a time, out of shared memory, while the next
// two are fetched. Each thread sums SPAN x SPAN results, SIDE apart.
#include "linear.glsl"
#include "dot.glsl"

const uint SIDE = PACK_ROWS / SPAN;
const uint PACK_VECTORS = PACK_BYTES / 16;
const uint FETCHES = 2 * PACK_VECTORS / THREADS;

// [operand][half of a tile's row][row]
shared uvec4 staged[2 * PACK_VECTORS];
uvec4 fetched[FETCHES];

void fetch(uvec2 corner, uint pack) {
  [[unroll]] for (uint f = 0; f < FETCHES; ++f) {
    uint index = f * THREADS + gl_LocalInvocationIndex;
    Address tiles =
        index < PACK_VECTORS ? codes_of_row(p.x, corner.x) : codes_of_row(p.w, corner.y);
    if (pack < column_packs())
      fetched[f] = Vector(at(tiles, pack * PACK_VECTORS + index % PACK_VECTORS, 16)).value;
  }
}

void main() {
  uvec2 corner;
  if (!find_tile(corner)) return;
  load_terms(corner);
  uint row = gl_LocalInvocationIndex / SIDE;
  uint column = gl_LocalInvocationIndex % SIDE;
  int sums[SPAN * SPAN];
  [[unroll]] for (uint i = 0; i < SPAN * SPAN; ++i)
    sums[i] = 0;

  fetch(corner, 0);
  barrier();
  for (uint pack = 0; pack < column_packs(); ++pack) {
    [[unroll]] for (uint f = 0; f < FETCHES; ++f) {
      uint index = f * THREADS + gl_LocalInvocationIndex;
      staged[index / PACK_VECTORS * PACK_VECTORS + index % 2 * PACK_ROWS +
             index % PACK_VECTORS / 2] = fetched[f];
    }
    barrier();
    fetch(corner, pack + 1);
    [[dont_unroll]] for (uint first = 0; first < PACK_VECTORS; first += PACK_ROWS) {
      uvec4 w[SPAN];
      [[unroll]] for (uint j = 0; j < SPAN; ++j)
        w[j] = staged[PACK_VECTORS + first + column + j * SIDE];
      [[unroll]] for (uint i = 0; i < SPAN; ++i) {
        uvec4 x = staged[first + row + i * SIDE];
        [[unroll]] for (uint j = 0; j < SPAN; ++j)
          sums[i * SPAN + j] = add_dot(sums[i * SPAN + j], x, w[j]);
      }
    }
    barrier();
  }
  [[unroll]] for (uint i = 0; i < SPAN * SPAN; ++i) {
    store_result(corner, row + i / SPAN * SIDE, column + i % SPAN * SIDE, sums[i]);
  }
}
