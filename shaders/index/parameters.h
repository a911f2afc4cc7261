// The interfaces of the index family's kernels. Ranks and the widths of loads are parameters and
// not constants, since they vary with a sequence's length.
#ifndef GPUOPS_SHADERS_INDEX_H
#define GPUOPS_SHADERS_INDEX_H
#include "../common/groups.h"
#include "../scan/combine.h"

BEGIN_FAMILY(index);

// What a negative index means.
const uint REFUSED = 0;
const uint FROM_THE_END = 1;
const uint SKIPPED = 2;

// What index_move does.
const uint GATHER = 0;
const uint SCATTER = 1;
const uint FILL = 2;

BEGIN_CONSTANTS;
CONSTANT(3, uint, INDEX_BYTES, 8);
CONSTANT(4, uint, NEGATIVES, REFUSED);
CONSTANT(5, uint, MOVE, GATHER);
CONSTANT(6, bool, ADDS_TO_KEYS, false);
CONSTANT(7, uint, COMBINE, 0);
CONSTANT(8, bool, WITH_TARGET, true);  // the target's own value is one of those combined
CONSTANT(9, bool, AVERAGES, false);
END_CONSTANTS;

const uint BOX_DIMS = 4;

// `count` places, a thread for each. The sizes go from the innermost, and the last is implied.
struct Box {
  uint sizes[BOX_DIMS - 1];
  uint count;
};

// A number that is linear in the place, most often an address.
struct Operand {
  Address start;
  int strides[BOX_DIMS];
};

// An index lies below `limit` and stands for `step` times itself.
struct Indexer {
  Operand indices;
  Address fault;
  int64_t limit;
  int64_t step;
};

struct MoveParameters {
  Box box;
  Operand plain;
  Operand indexed;
  Indexer indexer;
  uint64_t fill;  // the value, repeated
  uint unit_bytes;
};
SHADER(index_move, MoveParameters);

struct SpliceParameters {
  Box box;
  Operand result;
  Operand first;
  Operand second;
  Operand side;
  uint unit_bytes;
};
SHADER(index_splice, SpliceParameters);

struct KeyParameters {
  Box box;
  Operand keys;
  Operand base;
  Indexer indexer;
  int64_t ignored;  // an index, or -1
};
SHADER(index_keys, KeyParameters);

// The steps of index_claim.
const uint CLAIM = 0;
const uint DROP_OUTBID = 1;
const uint DROP_SORTED = 2;

struct ClaimParameters {
  Address keys;
  Address owners;
  Address sorted_keys;
  Address order;
  Groups groups;
  uint entries;
  uint step;
};
SHADER(index_claim, ClaimParameters);

// A node of index_reduce's tree has 2^FAN_BITS children.
const uint FAN_BITS = 4;

// Strides are in bytes.
struct Matrix {
  Address address;
  uint64_t row_stride;
  uint64_t column_stride;
};

struct ReduceParameters {
  Matrix target;  // a row for each key
  Matrix source;  // a row for each entry
  Address sorted_keys;
  Address order;  // 0 if it is that of the entries
  Address nodes;
  uint64_t scale;  // of the source, as the bits of a total
  Groups groups;
  uint entries;
  uint units;       // of a row
  uint unit_items;  // 1, or as many as a vector holds totals
  uint unit_bits;   // log2 of a workgroup's threads for each row
  uint levels;      // of the tree that are ready
  uint builds_level;
};
SHADER(index_reduce, ReduceParameters);

END_FAMILY;
#endif
