// The interface of scaled_dot_product_attention's tiled kernels. See tiles.glsl.
#include "../common/interface.h"

BEGIN_FAMILY(sdpa);

// What a dispatch computes.
const uint FORWARD = 0;
const uint QUERY_GRADIENT = 1;
const uint KEY_GRADIENTS = 2;  // of the keys and the values

BEGIN_CONSTANTS;
CONSTANT(3, uint, PASS, FORWARD);
CONSTANT(4, uint, K_DIM, 64);
CONSTANT(5, uint, V_DIM, 64);
CONSTANT(6, uint, MASK_TYPE, ABSENT);
CONSTANT(7, bool, DROPOUT, false);
CONSTANT(8, bool, MASK_GRADIENT, false);
CONSTANT(9, uint, TILE, 64);  // this and the next three are multiples of 32
CONSTANT(10, uint, STEP, 64);
CONSTANT(11, uint, DIM, 64);    // both head sizes, padded to whole slices
CONSTANT(12, uint, SLICE, 64);  // the columns of a workgroup's results
// attention_tiles.comp
CONSTANT(13, uint, UNROLLED_QUADS, 2);
// attention_tiles_khr.comp
CONSTANT(14, uint, SHAPE_M, 16);
CONSTANT(15, uint, SHAPE_N, 16);
CONSTANT(16, uint, SHAPE_K, 16);
CONSTANT(17, uint, SPAN, 1);    // a subgroup's rows, in matrices
CONSTANT(18, uint, BLOCK, 32);  // the part of a step whose scores it holds at once
CONSTANT(19, bool, PREFETCH, true);
CONSTANT(20, bool, LOCKSTEP, false);  // a subgroup is one vector of a CPU
END_CONSTANTS;

// [sequence, head, row, item], with strides in bytes. A row is whole aligned vectors, and holds
// zeros past the head's size.
struct Heads {
  Address address;
  uint64_t sequence;
  uint64_t head;
  uint64_t row;  // below 2^32
};

// Added to the scores. Strides are in bytes, and 0 where it is broadcast.
struct Mask {
  Address address;
  uint64_t sequence;
  uint64_t head;
  uint64_t own;
  uint64_t other;
};

READ_ONLY IN_MEMORY(8, Operands) {
  Heads own[2];
  Heads other[2];
  Heads results[2];
  Heads attended;  // the forward pass's result
  Mask mask;
};

struct Parameters {
  ADDRESS_OF(Operands) operands;
  Address log_sum_exp;    // contiguous [sequence, query head, query]
  Address statistics;     // the same, of vectors: see finish_row
  Address mask_ranges;    // see attention_mask_ranges.comp
  Address mask_gradient;  // contiguous float32 [sequence, query head, query, key], zeroed
  Address saved_seed;     // the forward pass writes these two, and the others read them
  Address saved_offset;
  uint64_t seed;
  uint64_t offset;
  uint first_group;  // the dispatch's part of the grid
  uint end_group;
  uint sequences;
  uint query_heads;
  uint group;  // query heads for each head of the keys
  uint band;   // heads whose workgroups run together
  uint own_rows;
  uint other_rows;
  uint lookahead;   // a query sees keys up to this far past its own position
  uint drop_below;  // of 65,536
  float scale;
  float kept_scale;
};
SHADER(attention_mask_ranges, Parameters);
SHADER(attention_tiles, Parameters);
SHADER(attention_tiles_khr, Parameters);

END_FAMILY;
