// The interface of kv_cache_update.comp.
#include "blocks.h"

BEGIN_FAMILY(kv_cache);

const uint IN_ORDER = 0;   // no positions: `cache` points at the first slot
const uint STARTS = 1;     // a position for each sequence
const uint PER_TOKEN = 2;  // a position for each token

BEGIN_CONSTANTS;
CONSTANT(3, uint, UNIT_BYTES, 16);
CONSTANT(4, uint, TOKENS, 2);
CONSTANT(5, uint, POSITIONS, IN_ORDER);
CONSTANT(6, uint, INDEX_BYTES, 8);
CONSTANT(7, bool, RING, false);
CONSTANT(8, uint, PAGE, 0);  // the slots in a block, if the cache is paged; only with STARTS
END_CONSTANTS;

READ_ONLY IN_MEMORY(8, PagedPositions) {
  Address starts;
  BlockTable table;
};

struct Parameters {
  Address cache;
  Address value;
  Address positions;  // with PAGE, a PagedPositions
  Address fault;
  uint64_t cache_strides[4];
  uint64_t value_strides[4];
  uint threads;
  uint tokens;  // of each sequence, in this dispatch
  uint heads;
  uint units;  // of each head
  uint capacity;
  uint position_stride;  // between sequences
  uint tokens_before;    // of each sequence, in other dispatches; modulo the capacity on a ring
  uint whole_length;     // of each sequence
};
SHADER(kv_cache_update, Parameters);

END_FAMILY;
