// What every attention kernel shares: which keys a query sees, and how products become weights.
//
// A cache's keys are numbered from the earliest that the dispatch's first token sees.
#include "parameters.h"
#include "../common/fault.glsl"
#include "../common/floats.glsl"
#include "../common/modulo.glsl"

PUSH_CONSTANTS(Parameters);

const bool MASKED = MASK_TYPE != ABSENT;
// A cache's scores are in base 2. Others stay in natural units, since an added mask holds values
// that would overflow in base 2.
#define TO_BASE_2 (CACHED ? 1.0 : LOG2_E)
// A softmax's reference may lag this far behind its maximum, which makes rescaling rare.
#define SLACK (CACHED ? 7.0 : 5.0)

// The keys that one sequence's queries see.
struct Band {
  uint slot;  // of key 0
  int own;    // the last key of the first query; far below 0 if there is nothing to see
  int window;
  bool faulty;
} band;

Heads mask;        // of that sequence
uint masked_keys;  // a mask of BOOL hides none after these

// The workgroup's place in the kernel's whole grid. False for a surplus one.
bool find_index(out uint index) {
  index = p.groups.first + group_index();
  return group_index() < p.groups.count;
}

int64_t index_of(Indices indices, uint sequence) {
  if (indices.address == 0) return indices.otherwise;
  // See load_optional.
  Address address =
      indices.address != 0 ? at(indices.address, sequence, indices.stride) : Address(p.problem);
  uint low = Word(address).value;
  uint high = Word(address + (indices.item_bytes - 4)).value;
  return indices.item_bytes == 4 ? int64_t(int(low)) : int64_t(packUint2x32(uvec2(low, high)));
}

void find_band(uint sequence) {
  const int NOTHING = -(1 << 30);
  band = Band(0, CACHED ? NOTHING : int(p.lookahead), 0, false);
  if (CACHED) sequence += p.problem.cache.first_sequence;
  if (MASKED) {
    mask = p.problem.mask;
    mask.address += sequence * mask.sequence;
    masked_keys = 0;
  }
  if (!CACHED) return;
  // Loads that wait for each other are most of a short call.
  Cache cache = p.problem.cache;
  band.window = cache.window;
  int64_t start = index_of(cache.starts, sequence);
  int64_t first = index_of(cache.firsts, sequence);
  if (start == -1) return;
  bool bad_start = start < 0 || start > cache.last_start;
  band.faulty = bad_start || first < 0;
  if (band.faulty) {
    raise_fault(bad_start ? p.problem.cache.start_fault : p.problem.cache.first_fault,
                bad_start ? start : first, cache.capacity);
    return;
  }
  start += int64_t(cache.first_token);
  first = max(first, start - band.window + 1);
  // With the loop of `modulo` in them, NVIDIA's kernels are up to 5% slower.
  band.slot = first < int64_t(cache.capacity) ? uint(first)
              : FEW_REGISTERS                 ? modulo(uint64_t(first), cache.capacity)
                                              : uint(uint64_t(first) % cache.capacity);
  band.own = int(max(start - first, NOTHING));
  if (MASKED && first < cache.mask_length) {
    mask.address += first;
    masked_keys = uint(min(cache.mask_length - first, int64_t(cache.capacity)));
  }
}

// A query sees the keys from x up to, but without, y.
uvec2 keys_of(uint query) {
  if (!CACHED) return uvec2(0, min(p.lookahead + query + 1, p.other_rows));
  int end = max(band.own + int(query) + 1, 0);
  return uvec2(max(end - band.window, 0), end);
}

// `head` counts from the one that `mask` is at.
float masked(float score, uint head, uint own_row, uint other_row) {
  if (!MASKED) return score;
  if (MASK_TYPE == BOOL) {
    uint shown = uint(Byte(mask.address + (other_row < masked_keys ? other_row : 0)).value);
    return other_row >= masked_keys || shown != 0 ? score : -FLOAT_INFINITY;
  }
  Address line = row_of(mask, 0, head, min(own_row, p.own_rows - 1));
  return score + load_float(MASK_TYPE, line + min(other_row, p.other_rows - 1) * mask.item, 0);
}

// What a product of a query and a key is multiplied by before `capped`.
float score_scale() {
  return CAPPED ? p.scale / p.softcap : CACHED ? p.scale * LOG2_E : p.scale;
}

float capped(float score) {
  return CAPPED ? accurate_tanh(vec4(score)).x * (p.softcap * LOG2_E) : score;
}

// A fused product would differ from the rounded one that became its row's maximum, which for a huge
// score is enough to overflow the weight.
float score_of(float product) {
  if (COSTLY_PRECISE || CAPPED) return capped(product * score_scale());
  precise float score = product * score_scale();
  return score;
}

float weight_of(float score, float reference) {
  return exp2((score - reference) * TO_BASE_2);
}

// A sink is one more score of each of a head's queries, which has no value. If its weight
// overflows, the others' become 0, as they should.
float sink_weight(uint query_head, float reference) {
  if (SINK_TYPE == ABSENT) return 0;
  return weight_of(load_float(SINK_TYPE, p.problem.sinks, query_head) * (CACHED ? LOG2_E : 1.0),
                   reference);
}

// A query with nothing to see gives zeros, and one at a bad position NaN.
float first_sum() {
  return band.faulty ? FLOAT_NAN : 0;
}

float normalizer(float sum) {
  return sum == 0 ? 0 : 1 / sum;
}

void store_log_sum_exp(uint64_t row, uint query_head, float reference, float sum) {
  if (CACHED) return;
  float total = sum == 0 ? 0 : reference + log(sum);
  if (SINK_TYPE != ABSENT && isinf(sum)) total = load_float(SINK_TYPE, p.problem.sinks, query_head);
  Float(p.log_sum_exp + row * 4).value = total;
}
