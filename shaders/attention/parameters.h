// The interface of cached_attention's kernels. See attention.glsl.
#include "../kv_cache/texels.h"

BEGIN_FAMILY(attention);

BEGIN_CONSTANTS;
CONSTANT(3, uint, CACHE_TYPE, FLOAT32);
CONSTANT(4, uint, K_DIM, 128);
CONSTANT(5, uint, V_DIM, 128);
CONSTANT(6, bool, WHOLE_VECTORS, true);  // every head of the query and the caches
CONSTANT(7, bool, CAPPED, false);
CONSTANT(22, bool, MASKED, false);  // not in attention_nv2.comp
// attention.comp and attention_decode_khr.comp
CONSTANT(8, uint, ROWS, 4);  // query heads that share each read of a key
CONSTANT(9, bool, SPLIT, false);
CONSTANT(10, uint, LANES, 8);
CONSTANT(11, uint, KEYS, 2);
CONSTANT(12, uint, WAYS, 16);
CONSTANT(13, bool, BOTH_IN_FLIGHT, false);  // the registers hold keys and values at once
CONSTANT(21, bool, FEW_REGISTERS, false);   // too few to hold the next step's during this one
// tiles.glsl
CONSTANT(14, uint, TILE_KEYS, 32);
CONSTANT(15, uint, TILE_TOKENS, 64);
// matrices.glsl
CONSTANT(16, uint, SHAPE_M, 16);
CONSTANT(17, uint, SHAPE_N, 16);
CONSTANT(18, uint, SHAPE_K, 16);
CONSTANT(19, bool, UNROLLED, true);
// attention_nv2.comp
CONSTANT(20, uint, UNROLLED_TILES, 1);
END_CONSTANTS;

// [sequence, token, head, item], with strides in bytes.
struct Heads {
  Address address;
  uint64_t sequence;
  uint64_t token;
  uint64_t head;
  uint64_t item;
};

// An index for each sequence. Without an address, `otherwise` serves for all.
struct Indices {
  Address address;
  uint stride;
  uint item_bytes;
  int64_t otherwise;
};

READ_ONLY IN_MEMORY(8, Problem) {
  Indices starts;
  Indices firsts;
  Heads k;
  Heads v;
  Heads k_scales;
  Heads v_scales;
  Address start_fault;
  Address first_fault;
  int64_t last_start;
  uint capacity;
  int window;
  Heads mask;  // a byte for each position, which is 0 if that is hidden
  int64_t mask_length;
  Pages pages;  // of caches that are textures, which have no `k` and `v`
};

struct Parameters {
  ADDRESS_OF(Problem) problem;
  Heads q;
  Address result;           // contiguous [sequence, token, query head, V_DIM]
  Address k_gathered;       // [sequence, head, `gathered`, K_PADDED]
  Address v_gathered;       // the same with V_PADDED
  Address split_softmaxes;  // each split's maximum and sum
  Address split_results;
  uint first_sequence;
  uint first_token;
  uint sequences;
  uint tokens;
  uint heads;  // of the caches
  uint group;  // query heads for each
  uint gathered;
  uint splits;
  float scale;
  float softcap;
};
SHADER(attention, Parameters);
SHADER(attention_decode_khr, Parameters);
SHADER(attention_gather, Parameters);
SHADER(attention_khr, Parameters);
SHADER(attention_merge, Parameters);
SHADER(attention_nv2, Parameters);

END_FAMILY;
