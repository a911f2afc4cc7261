// Attention without cooperative matrices: decoding, float32, and any layout. See attention.glsl.
//
// A team of LANES threads holds ROWS query heads of one token, each thread a few vectors of them,
// so one read of a key serves them all. WAYS teams take turns over a token's keys, KEYS at a time,
// each with an online softmax of its own, and merge at the end. With SPLIT, so do `splits`
// workgroups, through attention_merge.comp. Teams of more than one thread need full subgroups.
#include "attention.glsl"

const uint TEAMS = THREADS / LANES;
const uint STEP = WAYS * KEYS;
const uint K_VECTORS = (K_DIM + LANES * CACHE_ITEMS - 1) / (LANES * CACHE_ITEMS);
const uint V_VECTORS = (V_DIM + LANES * CACHE_ITEMS - 1) / (LANES * CACHE_ITEMS);
const uint K_QUADS = K_VECTORS * CACHE_QUADS;
const uint V_QUADS = V_VECTORS * CACHE_QUADS;

shared vec4 team_maxima[TEAMS];
shared float team_sums[TEAMS];
shared vec4 team_results[TEAMS * HEAD_QUADS];

uint lane;
uint capacity;
Band band;
Heads k, v, k_scales, v_scales;

vec4 query[ROWS * K_QUADS];
vec4 results[ROWS * V_QUADS];
float scores[KEYS * ROWS];
vec4 maxima;
vec4 sums;
// Past the last key these hold an earlier one or zeros, which get no weight.
uvec4 k_held[KEYS * K_VECTORS];
uvec4 v_held[KEYS * V_VECTORS];
float k_scale[KEYS];
float v_scale[KEYS];

// Where a thread's `quad`th quad starts in a head.
uint item_of(uint quad) {
  return (quad / CACHE_QUADS * LANES + lane) * CACHE_ITEMS + quad % CACHE_QUADS * 4;
}

#ifdef TEXELS
#include "../kv_cache/texels.glsl"

Pages pages;
uint head_page;

uvec4 load_texel(bool of_values, ivec3 place) {
  if (of_values) return imageLoad(v_texture, place);
  return imageLoad(k_texture, place);
}

// The same 16 bytes as load_items gives.
uvec4 load_texels(bool of_values, uint slot, uint item, uint dim) {
  ivec3 place = first_texel(pages, head_page, slot, (dim + 3) / 4) + ivec3(item / 4, 0, 0);
  uvec4 first = load_texel(of_values, place);
  if (CACHE_TYPE == FLOAT32) return first;
  bool has_second = item + 4 < dim;
  uvec4 second = load_texel(of_values, place + ivec3(has_second, 0, 0));
  return uvec4(as_words(first), has_second ? as_words(second) : uvec2(0));
}

#define LOAD_KEY(slot, item) load_texels(false, slot, item, K_DIM)
#define LOAD_VALUE(slot, item) load_texels(true, slot, item, V_DIM)
#else
#define LOAD_KEY(slot, first) \
  load_items(k.address + slot * k.token, k.item, CACHE_BYTES, first, K_DIM)
#define LOAD_VALUE(slot, first) \
  load_items(v.address + slot * v.token, v.item, CACHE_BYTES, first, V_DIM)
#endif

#define FETCH(held, held_scale, load, scales, vectors, dim, first, end)        \
  [[unroll]] for (uint u = 0; u < KEYS; ++u) {                                 \
    uint key = first + u * WAYS;                                               \
    uint slot = slot_of(band, key, capacity);                                  \
    if (FEW_REGISTERS) held_scale[u] = 0;                                      \
    [[unroll]] for (uint i = 0; i < vectors; ++i) {                            \
      uint item = item_of(i * CACHE_QUADS);                                    \
      if (FEW_REGISTERS) held[u * vectors + i] = uvec4(0);                     \
      if (key < end && ((i + 1) * LANES * CACHE_ITEMS <= dim || item < dim)) { \
        held[u * vectors + i] = load(slot, item);                              \
      }                                                                        \
    }                                                                          \
    if (CACHE_TYPE == INT8 && key < end)                                       \
      held_scale[u] = Float(scales.address + slot * scales.token).value;       \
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
  if (FEW_REGISTERS) FETCH(k_held, k_scale, LOAD_KEY, k_scales, K_VECTORS, K_DIM, first, end);
  [[unroll]] for (uint u = 0; u < KEYS; ++u) {
    [[unroll]] for (uint r = 0; r < ROWS; ++r)
      scores[u * ROWS + r] = 0;
    [[unroll]] for (uint j = 0; j < K_QUADS; ++j) {
      vec4 key = cache_quad(k_held[u * K_VECTORS + j / CACHE_QUADS], j % CACHE_QUADS);
      [[unroll]] for (uint i = 0; i < 4 * ROWS; ++i) {
        scores[u * ROWS + i / 4] =
            fma(query[i / 4 * K_QUADS + j][i % 4], key[i % 4], scores[u * ROWS + i / 4]);
      }
    }
    [[unroll]] for (uint r = 0; CACHE_TYPE == INT8 && r < ROWS; ++r)
      scores[u * ROWS + r] *= k_scale[u];
  }
  if (!FEW_REGISTERS)
    FETCH(k_held, k_scale, LOAD_KEY, k_scales, K_VECTORS, K_DIM, first + p.splits * STEP, end);
  [[unroll]] for (uint i = 0; i < KEYS * ROWS; ++i) {
    [[unroll]] for (uint step = 1; step < LANES; step *= 2)
      scores[i] += subgroupShuffleXor(scores[i], step);
    scores[i] = first + i / ROWS * WAYS < end ? capped(scores[i]) : -FLOAT_INFINITY;
    if (MASKED && !is_shown(first + i / ROWS * WAYS)) scores[i] = -FLOAT_INFINITY;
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
      vec4 value = cache_quad(v_held[u * V_VECTORS + j / CACHE_QUADS], j % CACHE_QUADS);
      [[unroll]] for (uint r = 0; r < ROWS; ++r)
        results[r * V_QUADS + j] = fma(vec4(weights[r]), value, results[r * V_QUADS + j]);
    }
  }
}

void attend(uint first, uint end, uint steps) {
  [[unroll]] for (uint i = 0; i < ROWS * V_QUADS; ++i)
    results[i] = vec4(0);
  maxima = vec4(-FLOAT_MAX);
  sums = vec4(band.faulty ? FLOAT_NAN : 0);
  [[unroll]] for (uint i = 0; i < KEYS * K_VECTORS; ++i)
    k_held[i] = uvec4(0);
  [[unroll]] for (uint i = 0; i < KEYS * V_VECTORS; ++i)
    v_held[i] = uvec4(0);
  [[unroll]] for (uint u = 0; u < KEYS; ++u)
    k_scale[u] = v_scale[u] = 0;
  if (!FEW_REGISTERS) FETCH(k_held, k_scale, LOAD_KEY, k_scales, K_VECTORS, K_DIM, first, end);
  if (!FEW_REGISTERS) FETCH(v_held, v_scale, LOAD_VALUE, v_scales, V_VECTORS, V_DIM, first, end);
  [[dont_unroll]] for (; steps > 0; --steps, first += p.splits * STEP) {
    score(first, end);
    raise_maxima();
    if (FEW_REGISTERS) FETCH(v_held, v_scale, LOAD_VALUE, v_scales, V_VECTORS, V_DIM, first, end);
    accumulate();
    if (!FEW_REGISTERS)
      FETCH(v_held, v_scale, LOAD_VALUE, v_scales, V_VECTORS, V_DIM, first + p.splits * STEP, end);
  }
}

// Merges the ways, and stores the first `rows` rows. The loop stays a loop, because fetching code
// that runs once takes longer than running it.
void finish(uint team, uint64_t first_row, uint rows, uint split) {
  uint first_team = team - team % WAYS;
  if (lane == 0) team_maxima[team] = maxima;
  barrier();
  vec4 tops = maxima;
  for (uint way = 0; way < WAYS; ++way) tops = max(tops, team_maxima[first_team + way]);
  vec4 factors = exp2(maxima - tops);
  [[dont_unroll]] for (uint r = 0; r < ROWS; ++r) {
    if (lane == 0) team_sums[team] = sums.x * factors.x;
    [[unroll]] for (uint j = 0; j < V_QUADS; ++j) {
      if (item_of(j) < V_DIM)
        team_results[team * HEAD_QUADS + item_of(j) / 4] = results[j] * factors.x;
    }
    barrier();
    [[dont_unroll]] for (uint quad = team % WAYS * LANES + lane; r < rows && quad < HEAD_QUADS;
                         quad += WAYS * LANES) {
      vec4 total = vec4(0);
      float sum = 0;
      for (uint way = 0; way < WAYS; ++way) {
        sum += team_sums[first_team + way];
        total += team_results[(first_team + way) * HEAD_QUADS + quad];
      }
      store_part(first_row + r, SPLIT, split, quad, total, tops.x, sum);
    }
    barrier();
    [[unroll]] for (uint j = V_QUADS; j < ROWS * V_QUADS; ++j)
      results[j - V_QUADS] = results[j];
    tops = tops.yzwx;
    sums = sums.yzwx;
    factors = factors.yzwx;
  }
}

void main() {
  uint thread = THREAD_INDEX(LANES > 1);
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
#ifdef TEXELS
  pages = p.problem.pages;
  head_page = first_page(pages, p.first_sequence + sequence, head);
#endif
  if (CACHE_TYPE == INT8) {
    k_scales = cache_head(p.problem.k_scales, sequence, head);
    v_scales = cache_head(p.problem.v_scales, sequence, head);
  }
  uvec2 keys = keys_of(band, token) + uvec2(split * STEP, 0);
  uint steps = ceil_div(max(keys.x, keys.y) - keys.x, p.splits * STEP);
  attend(keys.x + team % WAYS, keys.y, LANES > 1 ? subgroupMax(steps) : steps);
  finish(team, result_row(sequence, token, head * p.group + first_row),
         real ? p.group - first_row : 0, split);
}
