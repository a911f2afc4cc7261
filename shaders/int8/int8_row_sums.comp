// totals[row] = the sum of a row's partial sums. A workgroup has the 64 rows of one tile.
#include "linear.h"
PUSH_CONSTANTS(SumParameters);

shared int totals[PACK_ROWS];

void main() {
  if (group_index() >= p.row_tiles) return;
  uint thread = gl_LocalInvocationIndex;
  uint row = group_index() * PACK_ROWS + thread % PACK_ROWS;
  if (thread < PACK_ROWS) totals[thread] = 0;
  barrier();
  int sum = 0;
  for (uint tile = thread / PACK_ROWS; tile < p.column_tiles; tile += THREADS / PACK_ROWS) {
    sum += int(Word(at(p.partial_sums, row, 4) + tile * p.stride).value);
  }
  atomicAdd(totals[thread % PACK_ROWS], sum);
  barrier();
  if (thread < PACK_ROWS) Word(at(p.totals, row, 4)).value = uint(totals[thread]);
}
