// A workgroup's share of the work: TILE_M rows of `a`, and some pairs of columns of one part.
#include "parameters.h"
#include "../common/floats.glsl"
// After floats.glsl
#include "../common/row_items.glsl"

const bool FETCHES_WORDS = PREFETCH;
#include "../formats/decoder.glsl"

PUSH_CONSTANTS(Parameters);

const uint TEAMS = THREADS / LANES;
const uint STEP = LANES * RUN;
const uint UNITS = TILE_K / UNIT;
const bool SUMS_CHOICES = SHARE_TYPE != ABSENT;

uint thread;
uint first_row;
uint rows;
uint depth;  // of the sum
uint first_pair;
uint part_index;
Part parts[2];  // for each side of a pair

uint count_pairs(uint n) {
  return TWINS ? n : ceil_div(n, 2 * GAP) * GAP;
}

// It may lie past the part's last.
uint column_of(uint pair, uint side) {
  return TWINS ? pair : pair / GAP * 2 * GAP + pair % GAP + side * GAP;
}

// False for a surplus workgroup. Those that read the same weights are neighbours.
bool find_tile() {
  thread = THREAD_INDEX(SHUFFLED > 1);
  uint row_tiles = ceil_div(p.m, TILE_M);
  uint tile = group_index();
  [[dont_flatten]] if (row_tiles > 1)
    tile /= row_tiles;
  first_row = (group_index() - tile * row_tiles) * TILE_M;
  rows = TILE_M == 1 ? 1 : min(p.m - first_row, TILE_M);
  depth = SUMS_CHOICES ? CHOICES * p.k : p.k;

  const uint STARTS[] = {0, SECOND_PART, THIRD_PART, FOURTH_PART};
  uint start = 0;
  part_index = 0;
  [[unroll]] for (uint i = 1; i < MOST_PARTS; ++i) {
    if (STARTS[i] == 0 || tile < STARTS[i]) continue;
    start = STARTS[i];
    part_index = i;
  }
  parts[0] = p.part;
  if (SECOND_PART > 0) parts[0] = p.extras.parts[part_index];
  parts[1] = parts[0];
  if (TWINS) parts[1] = p.extras.parts[1];
  first_pair = (tile - start) * p.turns * 2 * TEAMS;
  return first_pair < count_pairs(parts[0].n);
}
