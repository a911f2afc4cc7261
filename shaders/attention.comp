// Attention without cooperative matrices: decoding, float32, and any layout. See attention.glsl.
//
// A team of LANES threads holds ROWS query heads of one token, each thread a few vectors of them,
// so one read of a key serves them all. WAYS teams take turns over a token's keys, KEYS at a time,
// each with an online softmax of its own, and merge at the end. With SPLIT, so do `splits`
// workgroups, through attention_merge.comp. Teams of more than one thread need full subgroups.
#version 460
#include "common/base.glsl"

#include "common/attention.glsl"

layout(constant_id = 8) const uint LANES = 8;
layout(constant_id = 9) const uint ROWS = 4;
layout(constant_id = 10) const uint KEYS = 2;
layout(constant_id = 11) const uint WAYS = 16;
layout(constant_id = 12) const bool SPLIT = false;
layout(constant_id = 13) const uint UNPACK = 0;

const uint TEAMS = THREADS / LANES;
const uint STEP = WAYS * KEYS;
const uint K_VECTORS = (K_DIM + LANES * CACHE_ITEMS - 1) / (LANES * CACHE_ITEMS);
const uint V_VECTORS = (V_DIM + LANES * CACHE_ITEMS - 1) / (LANES * CACHE_ITEMS);
const uint K_QUADS = K_VECTORS * CACHE_QUADS;
const uint V_QUADS = V_VECTORS * CACHE_QUADS;
const uint HEAD_QUADS = (V_DIM + 3) / 4;
// The reference maximum may lag this far behind, which makes rescaling rare.
const float SLACK = 6;

shared vec2 team_softmax[TEAMS * ROWS];
shared vec4 team_results[TEAMS * HEAD_QUADS];

uint lane;
uint capacity;
Band band;
Heads k, v, k_scales, v_scales;

vec4 query[ROWS * K_QUADS];
vec4 results[ROWS * V_QUADS];
float scores[KEYS * ROWS];
float maxima[ROWS];
float sums[ROWS];
// Past the last key these keep an earlier one, which gets no weight.
uvec4 k_held[KEYS * K_VECTORS];
uvec4 v_held[KEYS * V_VECTORS];
float k_scale[KEYS];
float v_scale[KEYS];

// Where a thread's `quad`th quad starts in a head.
uint item_of(uint quad) {
  return (quad / CACHE_QUADS * LANES + lane) * CACHE_ITEMS + quad % CACHE_QUADS * 4;
}

#define FETCH(held, held_scale, cache, scales, vectors, dim, first, end)                        \
  [[unroll]] for (uint u = 0; u < KEYS; ++u) {                                                  \
    uint key = first + u * WAYS;                                                                \
    uint slot = slot_of(band, key, capacity);                                                   \
    [[unroll]] for (uint i = 0; i < vectors; ++i) {                                             \
      uint item = item_of(i * CACHE_QUADS);                                                     \
      if (key < end && ((i + 1) * LANES * CACHE_ITEMS <= dim || item < dim)) {                  \
        held[u * vectors + i] =                                                                 \
            load_items(cache.address + slot * cache.token, cache.item, CACHE_BYTES, item, dim); \
      }                                                                                         \
    }                                                                                           \
    if (CACHE_TYPE == INT8 && key < end)                                                        \
      held_scale[u] = Float(scales.address + slot * scales.token).value;                        \
  }

vec4 held_quad(uvec4 vector, uint quad, uint how) {
  if (CACHE_TYPE != INT8 || how == 0) return cache_quad(vector, quad);
  // Converting integers is slow. A code set into the mantissa of a power of two needs only a
  // subtraction.
  uint word = vector[quad];
  uvec4 bits = uvec4(word, word, word >> 16, word >> 16) & uvec4(0xFF, 0xFF00, 0xFF, 0xFF00) ^
               uvec4(0x4B000080u, 0x47008000u, 0x4B000080u, 0x47008000u);
  precise vec4 codes = uintBitsToFloat(bits) - vec4(8388736.0, 32896.0, 8388736.0, 32896.0);
  return codes;
}

void load_query(uint row, Address head) {
  [[unroll]] for (uint j = 0; j < K_QUADS; ++j) {
    uint item = min(item_of(j), (K_DIM - 1) / 4 * 4);
    uvec4 vector = WHOLE_VECTORS ? load_unit(head + item * ITEM_BYTES, 4 * ITEM_BYTES)
                                 : load_items(head, p.q.item, ITEM_BYTES, item, K_DIM);
    query[row * K_QUADS + j] = item_of(j) < K_DIM ? get_quad(vector, 0) * score_scale() : vec4(0);
  }
}

void score(uint first, uint end) {
  [[unroll]] for (uint u = 0; u < KEYS; ++u) {
    [[unroll]] for (uint r = 0; r < ROWS; ++r)
      scores[u * ROWS + r] = 0;
    [[unroll]] for (uint j = 0; j < K_QUADS; ++j) {
      vec4 key = held_quad(k_held[u * K_VECTORS + j / CACHE_QUADS], j % CACHE_QUADS, UNPACK & 1);
      [[unroll]] for (uint i = 0; i < 4 * ROWS; ++i) {
        scores[u * ROWS + i / 4] =
            fma(query[i / 4 * K_QUADS + j][i % 4], key[i % 4], scores[u * ROWS + i / 4]);
      }
    }
    [[unroll]] for (uint r = 0; CACHE_TYPE == INT8 && r < ROWS; ++r)
      scores[u * ROWS + r] *= k_scale[u];
  }
  FETCH(k_held, k_scale, k, k_scales, K_VECTORS, K_DIM, first + STEP, end);
  [[unroll]] for (uint i = 0; i < KEYS * ROWS; ++i) {
    [[unroll]] for (uint step = 1; step < LANES; step *= 2)
      scores[i] += subgroupShuffleXor(scores[i], step);
    scores[i] = first + i / ROWS * WAYS < end ? capped(scores[i]) : -FLOAT_INFINITY;
  }
}

void raise_maxima() {
  float tops[ROWS];
  bool behind = false;
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    tops[r] = maxima[r];
    [[unroll]] for (uint u = 0; u < KEYS; ++u)
      tops[r] = max(tops[r], scores[u * ROWS + r]);
    behind = behind || tops[r] - maxima[r] > SLACK;
  }
  [[dont_flatten]] if (behind) {
    [[unroll]] for (uint r = 0; r < ROWS; ++r) {
      float factor = exp2(maxima[r] - tops[r]);
      maxima[r] = tops[r];
      sums[r] *= factor;
      [[unroll]] for (uint j = 0; j < V_QUADS; ++j)
        results[r * V_QUADS + j] *= factor;
    }
  }
}

void accumulate() {
  [[unroll]] for (uint u = 0; u < KEYS; ++u) {
    float weights[ROWS];
    [[unroll]] for (uint r = 0; r < ROWS; ++r) {
      weights[r] = exp2(scores[u * ROWS + r] - maxima[r]);
      sums[r] += weights[r];
      if (CACHE_TYPE == INT8) weights[r] *= v_scale[u];
    }
    [[unroll]] for (uint j = 0; j < V_QUADS; ++j) {
      vec4 value = held_quad(v_held[u * V_VECTORS + j / CACHE_QUADS], j % CACHE_QUADS, UNPACK & 2);
      [[unroll]] for (uint r = 0; r < ROWS; ++r)
        results[r * V_QUADS + j] = fma(vec4(weights[r]), value, results[r * V_QUADS + j]);
    }
  }
}

void attend(uint first, uint end, uint steps) {
  [[unroll]] for (uint i = 0; i < ROWS * V_QUADS; ++i)
    results[i] = vec4(0);
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    maxima[r] = -FLOAT_MAX;
    sums[r] = band.faulty ? FLOAT_NAN : 0;
  }
  [[unroll]] for (uint i = 0; i < KEYS * K_VECTORS; ++i)
    k_held[i] = uvec4(0);
  [[unroll]] for (uint i = 0; i < KEYS * V_VECTORS; ++i)
    v_held[i] = uvec4(0);
  [[unroll]] for (uint u = 0; u < KEYS; ++u)
    k_scale[u] = v_scale[u] = 0;
  FETCH(k_held, k_scale, k, k_scales, K_VECTORS, K_DIM, first, end);
  FETCH(v_held, v_scale, v, v_scales, V_VECTORS, V_DIM, first, end);
  [[dont_unroll]] for (; steps > 0; --steps, first += STEP) {
    score(first, end);
    raise_maxima();
    accumulate();
    FETCH(v_held, v_scale, v, v_scales, V_VECTORS, V_DIM, first + STEP, end);
  }
}

// Merges row `r` over the ways, and stores it if it is `real`.
void finish_row(uint r, uint team, uint64_t row, uint split, bool real) {
  uint first_team = team - team % WAYS;
  float top = -FLOAT_MAX;
  for (uint way = 0; way < WAYS; ++way)
    top = max(top, team_softmax[(first_team + way) * ROWS + r].x);
  float factor = exp2(maxima[r] - top);
  [[unroll]] for (uint j = 0; j < V_QUADS; ++j) {
    if (item_of(j) < V_DIM)
      team_results[team * HEAD_QUADS + item_of(j) / 4] = results[r * V_QUADS + j] * factor;
  }
  barrier();
  for (uint quad = team % WAYS * LANES + lane; real && quad < HEAD_QUADS; quad += WAYS * LANES) {
    vec4 total = vec4(0);
    float sum = 0;
    for (uint way = 0; way < WAYS; ++way) {
      vec2 softmax = team_softmax[(first_team + way) * ROWS + r];
      sum += softmax.y * exp2(softmax.x - top);
      total += team_results[(first_team + way) * HEAD_QUADS + quad];
    }
    if (!SPLIT) {
      store_quad(result_of(row), quad, V_DIM, total * normalizer(sum));
      continue;
    }
    uint64_t part = row * p.splits + split;
    Vector(p.v_gathered + (part * HEAD_QUADS + quad) * 16).value = floatBitsToUint(total);
    if (quad == 0) Pair(p.k_gathered + part * 8).value = floatBitsToUint(vec2(top, sum));
  }
  barrier();
}

void main() {
  uint thread = LANES > 1 ? gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID
                          : gl_LocalInvocationIndex;
  uint team = thread / LANES;
  lane = thread % LANES;

  // The grid is [sequence, bundle of units, split, head]; a unit is ROWS query heads of a token.
  uint token_units = ceil_div(p.group, ROWS);
  uint bundles = ceil_div(p.tokens * token_units, TEAMS / WAYS);
  uint head = group_index() % p.heads;
  uint split = group_index() / p.heads % p.splits;
  uint bundle = group_index() / (p.heads * p.splits);
  uint sequence = bundle / bundles;
  if (sequence >= p.sequences) return;
  // The last tokens have the most to do, so they start first.
  uint unit = (bundles - 1 - bundle % bundles) * (TEAMS / WAYS) + team / WAYS;
  bool real = unit < p.tokens * token_units;
  uint token = min(unit / token_units, p.tokens - 1);
  uint first_row = unit % token_units * ROWS;
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    load_query(r, query_of(sequence, token, head * p.group + min(first_row + r, p.group - 1)));
  }

  band = band_of(sequence);
  capacity = p.problem.capacity;
  k = cache_head(p.problem.k, sequence, head);
  v = cache_head(p.problem.v, sequence, head);
  if (CACHE_TYPE == INT8) {
    k_scales = cache_head(p.problem.k_scales, sequence, head);
    v_scales = cache_head(p.problem.v_scales, sequence, head);
  }
  uvec2 keys = keys_of(band, token);
  uint steps = ceil_div(ceil_div(keys.y - keys.x, STEP), p.splits);
  uint first = keys.x + split * steps * STEP;
  attend(first + team % WAYS, min(first + steps * STEP, keys.y),
         LANES > 1 ? subgroupMax(steps) : steps);

  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    if (lane == 0) team_softmax[team * ROWS + r] = vec2(maxima[r], sums[r]);
  }
  barrier();
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    finish_row(r, team, result_row(sequence, token, head * p.group + first_row + r), split,
               real && first_row + r < p.group);
  }
}
