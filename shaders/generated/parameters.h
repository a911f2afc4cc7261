// The interface of the kernels that torch.compile writes; see python/gpuops/device/_compiler.
//
// Such a kernel has items, numbered by x. If it reduces, each has places, numbered by r, which
// SHARERS threads share. A thread takes LANES neighbours at once, in each of its TURNS.
#include "../common/groups.h"

BEGIN_FAMILY(generated);

// The forms. In those with rows, the lanes are places, and in the others they are items.
const uint POINTWISE = 0;
const uint COLUMNS = 1;
const uint LONG_ROWS = 2;
const uint HELD_ROWS = 3;  // the turns cover a row, whose values stay in registers

// The bits of a tensor's role.
const uint WRITTEN = 1;
const uint IN_VECTORS = 2;
const uint GUARDED = 4;  // an index into it may be out of range

BEGIN_CONSTANTS;
CONSTANT(3, uint, LANES, 1);
CONSTANT(4, uint, TURNS, 1);
CONSTANT(5, uint, SHARERS, 1);
CONSTANT(6, uint, SHUFFLED, 1);  // threads that exchange by shuffles
CONSTANT(7, bool, ALIGNED, false);
END_CONSTANTS;

const uint PUSHED_WORDS = 12;

struct Parameters {
  Groups groups;
  Address index_fault;
  Address zero_fault;
  // The sizes, then each tensor's address, and after that its length if it is guarded. If they do
  // not fit, the last is the address of the rest.
  uint64_t words[PUSHED_WORDS];
  uint tail;  // if not 0, the dispatch takes only so many of the last items
};
SHADER(generated, Parameters);

END_FAMILY;
