// Finds the steps that the tiled kernels can skip, and those that need not read the mask.
//
// A workgroup for each tile of each plane of the mask writes two ranges of the other side's rows:
// one outside which all is -inf, and the first run in which all is 0. That suits causal, padded and
// sliding masks. Here `sequences` and `query_heads` count the mask's own.
#include "problem.glsl"

const uint NONE = 1u << 31;
const uint IN_FLIGHT = 16;

shared uint seen_first, seen_end, clear_first, clear_end;

void main() {
  uint index;
  if (!find_index(index)) return;
  uint tiles = ceil_div(p.own_rows, TILE);
  uint own_first = index % tiles * TILE;
  uint own_count = min(TILE, p.own_rows - own_first);
  find_band(index / tiles / p.query_heads);
  mask.address += index / tiles % p.query_heads * mask.head;
  if (mask.row == 0) own_count = 1;
  if (gl_LocalInvocationIndex == 0) {
    seen_first = clear_first = NONE;
    seen_end = 0;
    clear_end = p.other_rows;
  }
  // Beside a sink, the lowest finite value has no weight even in a row that holds nothing else.
  float lowest = SINK_TYPE == ABSENT ? -FLOAT_INFINITY : MASK_TYPE == FLOAT16 ? -65504 : -3e38;
  for (uint first = 0; first < p.other_rows; first += THREADS) {
    uint row = min(first + gl_LocalInvocationIndex, p.other_rows - 1);
    bool hidden = true;
    bool clear = true;
    for (uint own = 0; own < own_count; own += IN_FLIGHT) {
      [[unroll]] for (uint i = 0; i < IN_FLIGHT; ++i) {
        float value = masked(0, 0, own_first + min(own + i, own_count - 1), row);
        hidden = hidden && value <= lowest;
        clear = clear && value == 0;
      }
    }
    barrier();
    if (!hidden) {
      atomicMin(seen_first, row);
      atomicMax(seen_end, row + 1);
    }
    if (clear) atomicMin(clear_first, row);
    barrier();
    if (!clear && row > clear_first) atomicMin(clear_end, row);
  }
  barrier();
  if (gl_LocalInvocationIndex == 0) {
    Vector(at(p.mask_ranges, index, 16)).value =
        uvec4(min(seen_first, seen_end), seen_end, clear_first, clear_end);
  }
}
