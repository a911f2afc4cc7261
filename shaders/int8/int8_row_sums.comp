// totals[row] = the sum of a row's partial sums. A workgroup has the 64 rows of one tile.
#version 460
#include "../common/base.glsl"

struct Parameters {
  Address partial_sums;
  uint64_t stride;  // in bytes, between column tiles
  Address totals;
  uint row_tiles;
  uint column_tiles;
};
PUSH_CONSTANTS(Parameters p);

const uint ROWS = 64;
shared int totals[ROWS];

void main() {
  if (group_index() >= p.row_tiles) return;
  uint thread = gl_LocalInvocationIndex;
  uint row = group_index() * ROWS + thread % ROWS;
  if (thread < ROWS) totals[thread] = 0;
  barrier();
  int sum = 0;
  for (uint tile = thread / ROWS; tile < p.column_tiles; tile += THREADS / ROWS) {
    sum += int(Word(at(p.partial_sums, row, 4) + tile * p.stride).value);
  }
  atomicAdd(totals[thread % ROWS], sum);
  barrier();
  if (thread < ROWS) Word(at(p.totals, row, 4)).value = uint(totals[thread]);
}
