// What cached_attention's kernels share.
//
// Splits take turns over the keys, a step each, so that neighbouring workgroups read neighbouring
// memory. A dispatch covers some consecutive tokens of some sequences. Its keys are numbered from
// the earliest that its first token sees. Scores are kept in base 2.
#include "parameters.h"
#include "../common/fault.glsl"
#include "../common/floats.glsl"
#include "../common/modulo.glsl"

const uint CACHE_BYTES = CACHE_TYPE == INT8 ? 1 : CACHE_TYPE == FLOAT32 ? 4 : 2;
const uint CACHE_ITEMS = 16 / CACHE_BYTES;
const uint CACHE_QUADS = CACHE_ITEMS / 4;
const uint HEAD_QUADS = (V_DIM + 3) / 4;
// A softmax's reference maximum may lag this far behind, which makes rescaling rare.
const float SLACK = 6;
// Head sizes in the matrix kernels' copy of the caches.
const uint K_PADDED = (K_DIM + 31) / 32 * 32;
const uint V_PADDED = (V_DIM + 31) / 32 * 32;

PUSH_CONSTANTS(Parameters);

struct Band {
  uint slot;  // of key 0
  int own;    // the first token's own key; far below 0 if there is nothing to see
  int window;
  bool faulty;
};

// The mask of the band's first keys. Later ones are not hidden.
Address key_mask;
uint masked_keys;

int64_t index_of(Indices indices, uint sequence) {
  if (indices.address == 0) return indices.otherwise;
  // See load_optional.
  Address address =
      indices.address != 0 ? at(indices.address, sequence, indices.stride) : Address(p.problem);
  uint low = Word(address).value;
  uint high = Word(address + (indices.item_bytes - 4)).value;
  return indices.item_bytes == 4 ? int64_t(int(low)) : int64_t(packUint2x32(uvec2(low, high)));
}

Band band_of(uint sequence) {
  const int NOTHING = -(1 << 30);
  // Loads that wait for each other are most of a short call.
  Indices starts = p.problem.starts;
  Indices firsts = p.problem.firsts;
  int64_t last_start = p.problem.last_start;
  uint capacity = p.problem.capacity;
  Band band = Band(0, NOTHING, p.problem.window, false);
  int64_t start = index_of(starts, p.first_sequence + sequence);
  int64_t first = index_of(firsts, p.first_sequence + sequence);
  if (MASKED) {
    key_mask = p.problem.mask.address + (p.first_sequence + sequence) * p.problem.mask.sequence;
    masked_keys = 0;
  }
  if (start == -1) return band;
  bool bad_start = start < 0 || start > last_start;
  band.faulty = bad_start || first < 0;
  if (band.faulty) {
    raise_fault(bad_start ? p.problem.start_fault : p.problem.first_fault,
                bad_start ? start : first, capacity);
    return band;
  }
  start += int64_t(p.first_token);
  first = max(first, start - band.window + 1);
  // With the loop of `modulo` in them, NVIDIA's kernels are up to 5% slower.
  band.slot = first < int64_t(capacity) ? uint(first)
              : FEW_REGISTERS           ? modulo(uint64_t(first), capacity)
                                        : uint(uint64_t(first) % capacity);
  band.own = int(max(start - first, NOTHING));
  if (MASKED && first < p.problem.mask_length) {
    key_mask += first;
    masked_keys = uint(min(p.problem.mask_length - first, int64_t(capacity)));
  }
  return band;
}

bool is_shown(uint key) {
  if (!MASKED) return true;
  uint shown = uint(Byte(key_mask + (key < masked_keys ? key : 0)).value);
  return key >= masked_keys || shown != 0;
}

// A token sees the keys from x up to, but without, y.
uvec2 keys_of(Band band, uint token) {
  int end = max(band.own + int(token) + 1, 0);
  return uvec2(max(end - band.window, 0), end);
}

uint slot_of(Band band, uint key, uint capacity) {
  uint slot = band.slot + key;
  return slot >= capacity ? slot - capacity : slot;
}

// Moves `address` to one head of one sequence.
Heads cache_head(Heads heads, uint sequence, uint head) {
  heads.address += (p.first_sequence + sequence) * heads.sequence + head * heads.head;
  return heads;
}

Address query_of(uint sequence, uint token, uint query_head) {
  return p.q.address + sequence * p.q.sequence + token * p.q.token + query_head * p.q.head;
}

uint64_t result_row(uint sequence, uint token, uint query_head) {
  return (uint64_t(sequence) * p.tokens + token) * (p.heads * p.group) + query_head;
}

Address result_of(uint64_t row) {
  return p.result + row * (V_DIM * ITEM_BYTES);
}

// 16 bytes of a head, from item `first` on, with zeros past its end. `first` is inside it.
uvec4 load_items(Address head, uint64_t item_stride, uint item_bytes, uint first, uint dim) {
  if (WHOLE_VECTORS) return Vector(head + first * item_bytes).value;
  uvec4 words = uvec4(0);
  [[unroll]] for (uint i = 0; i < 16 / item_bytes; ++i) {
    uint item = load_unit(head + min(first + i, dim - 1) * item_stride, item_bytes).x;
    if (first + i < dim) words[i * item_bytes / 4] |= item << (i * item_bytes % 4 * 8);
  }
  return words;
}

vec4 cache_quad(uvec4 vector, uint quad) {
  if (CACHE_TYPE == INT8) return vec4(ivec4(vector[quad]) << ivec4(24, 16, 8, 0) >> 24);
  return get_quad(CACHE_TYPE, vector, quad);
}

// What a product of a query and a key is multiplied by before `capped`.
float score_scale() {
  return CAPPED ? p.scale / p.softcap : p.scale * LOG2_E;
}

float capped(float score) {
  return CAPPED ? accurate_tanh(vec4(score)).x * (p.softcap * LOG2_E) : score;
}

// A token with nothing to see gives zeros.
float normalizer(float sum) {
  return sum == 0 ? 0 : 1 / sum;
}

// A quad of a row's result, or with `splits`, of one split's part for attention_merge.comp.
void store_part(uint64_t row, bool splits, uint split, uint quad, vec4 total, float top,
                float sum) {
  if (!splits) {
    store_quad(result_of(row), quad, V_DIM, total * normalizer(sum));
    return;
  }
  uint64_t part = row * p.splits + split;
  Vector(p.split_results + (part * HEAD_QUADS + quad) * 16).value = floatBitsToUint(total);
  if (quad == 0) Pair(p.split_softmaxes + part * 8).value = floatBitsToUint(vec2(top, sum));
}
