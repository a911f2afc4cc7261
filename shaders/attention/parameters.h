// The interface of attention's kernels, for training, prompts and decoding. See problem.glsl.
#ifndef GPUOPS_SHADERS_ATTENTION_H
#define GPUOPS_SHADERS_ATTENTION_H
#include "../common/groups.h"
#include "../common/heads.h"
#include "../common/types.h"
#include "../kv_cache/blocks.h"
#include "../kv_cache/texels.h"

BEGIN_FAMILY(attention);

// What a dispatch computes.
const uint FORWARD = 0;
const uint QUERY_GRADIENT = 1;
const uint KEY_GRADIENTS = 2;  // of the keys and the values

BEGIN_CONSTANTS;
CONSTANT(3, uint, PASS, FORWARD);
CONSTANT(4, uint, KEY_TYPE, FLOAT32);  // of the keys and values that the kernel reads
CONSTANT(5, uint, K_DIM, 64);
CONSTANT(6, uint, V_DIM, 64);
CONSTANT(7, uint, MASK_TYPE, ABSENT);  // a floating mask is added to the scores; BOOL hides keys
CONSTANT(8, bool, CACHED, false);
CONSTANT(9, bool, CAPPED, false);  // only with CACHED
CONSTANT(10, bool, DROPOUT, false);
CONSTANT(11, bool, MASK_GRADIENT, false);
CONSTANT(12, bool, WHOLE_VECTORS, true);  // in the rows of the keys and values
CONSTANT(13, bool, FEW_REGISTERS, false);
// The rest share out the work. Each kernel's opening comment says how.
CONSTANT(14, uint, STEP, 64);
CONSTANT(15, uint, ROWS, 4);
CONSTANT(16, uint, LANES, 8);
CONSTANT(17, bool, PREFETCH, true);
CONSTANT(18, uint, WAYS, 16);
CONSTANT(19, uint, TILE, 64);
CONSTANT(20, uint, SLICE, 64);
CONSTANT(21, uint, DIM, 64);  // both head sizes, padded to whole slices
CONSTANT(22, uint, UNROLLED_QUADS, 2);
CONSTANT(23, uint, SHAPE_M, 16);
CONSTANT(24, uint, SHAPE_N, 16);
CONSTANT(25, uint, SHAPE_K, 16);
CONSTANT(26, uint, BLOCK, 32);
CONSTANT(27, bool, SOFTWARE, false);  // a subgroup is one vector of a CPU
CONSTANT(28, uint, SINK_TYPE, ABSENT);
CONSTANT(29, uint, PART, 64);
CONSTANT(30, bool, SCALED, false);  // TYPE is bfloat16, and the matrices are float16
CONSTANT(31, bool, MERGES, false);  // a graph sets it; see last_split.glsl
CONSTANT(32, uint, PAGE, 0);        // the slots in a block, if the cache is paged
END_CONSTANTS;

// An index for each sequence. Without an address, `otherwise` serves for all.
struct Indices {
  Address address;
  uint stride;
  uint item_bytes;
  int64_t otherwise;
};

struct Cache {
  Indices starts;
  Indices firsts;
  Heads scales[2];    // of int8 keys and values
  Heads gathered[2];  // see attention_gather.comp
  Address start_fault;
  Address first_fault;
  int64_t last_start;
  int64_t mask_length;
  uint capacity;
  int window;
  uint first_sequence;  // of the queries at hand, among the call's
  uint first_token;
  Pages pages;  // of textures, which stand for `other`
  BlockTable table;
};

// A kernel's own rows are queries, and the other side's are keys, except in KEY_GRADIENTS.
READ_ONLY IN_MEMORY(8, Problem) {
  Heads own[2];
  Heads other[2];
  Heads results[2];
  Heads attended;  // the forward pass's result
  Heads mask;      // with own rows for rows, and the other side's for items
  Cache cache;
  Address sinks;          // contiguous [query head]
  Address mask_gradient;  // contiguous float32 [sequence, query head, query, key], zeroed
  Address saved_seed;     // the forward pass writes these two, and the others read them
  Address saved_offset;
  // With SCALED, of `own` and then of `other`, or of what was gathered. See attention_scale.comp.
  Address units[4];
};

struct Parameters {
  ADDRESS_OF(Problem) problem;
  Address log_sum_exp;  // contiguous [sequence, query head, query]; not with CACHED
  Address statistics;   // the same, of vectors: see finish_row, and splits.glsl
  Address mask_ranges;  // see attention_mask_ranges.comp; with MERGES, the counters
  uint64_t seed;
  uint64_t offset;
  Groups groups;
  uint sequences;
  uint query_heads;
  uint group;  // query heads for each head of the keys
  uint band;   // heads whose workgroups run together
  uint own_rows;
  uint other_rows;
  uint lookahead;   // without CACHED, a query sees keys up to this far past its own position
  uint drop_below;  // of 65,536
  uint splits;
  uint sharers;  // see merge.glsl
  float scale;
  float softcap;
  float kept_scale;
};
SHADER(attention_decode, Parameters);
SHADER(attention_decode_khr, Parameters);
SHADER(attention_gather, Parameters);
SHADER(attention_mask_ranges, Parameters);
SHADER(attention_tiles, Parameters);
SHADER(attention_tiles_khr, Parameters);

struct ScaleParameters {
  Heads from;
  Heads to;       // may be the same
  Address units;  // contiguous float32 [sequence, head, row]
  Groups groups;
  uint heads;
  uint rows;
};
SHADER(attention_scale, ScaleParameters);

END_FAMILY;
#endif
