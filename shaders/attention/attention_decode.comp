// Attention for a few queries without cooperative matrices. See splits.glsl.
//
// A team of LANES threads holds ROWS query heads of one token, each thread a few vectors of them,
// so one read of a key serves them all. WAYS teams share a STEP of a token's keys, each with an
// online softmax of its own, and merge at the end. With PREFETCH, they hold the next step's
// meanwhile. Teams of more than one thread need full subgroups.
#include "splits.glsl"

const uint TEAMS = THREADS / LANES;
const uint KEYS = STEP / WAYS;
const uint K_VECTORS = (K_DIM + LANES * KEY_ITEMS - 1) / (LANES * KEY_ITEMS);
const uint V_VECTORS = (V_DIM + LANES * KEY_ITEMS - 1) / (LANES * KEY_ITEMS);
const uint K_QUADS = K_VECTORS * KEY_QUADS;
const uint V_QUADS = V_VECTORS * KEY_QUADS;
// A thread that has no room for a whole share of a query or a key reads them as it goes. It has
// one row and one key.
const uint MOST_QUADS = K_QUADS > V_QUADS ? K_QUADS : V_QUADS;
const bool STREAMS = (FEW_REGISTERS ? MOST_QUADS : 0) > 8;
const bool FETCHES_LATE = !(PREFETCH || STREAMS);

shared vec4 team_maxima[TEAMS];
shared float team_sums[TEAMS];
shared uvec4 staged[TEAMS * HEAD_QUADS > 2 * THREADS ? TEAMS * HEAD_QUADS : 2 * THREADS];
#include "merge.glsl"
// After merge.glsl
#include "last_split.glsl"

uint lane;
uvec3 row;  // the first, as splits.glsl has it
uint rows;  // those that exist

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
  return (quad / KEY_QUADS * LANES + lane) * KEY_ITEMS + quad % KEY_QUADS * 4;
}

#define FETCH(held, held_scale, operand, vectors, dim, first, end)         \
  [[unroll]] for (uint u = 0; u < KEYS; ++u) {                             \
    uint key = first + u * WAYS;                                           \
    if (!PREFETCH) held_scale[u] = 0;                                      \
    [[unroll]] for (uint i = 0; i < vectors; ++i) {                        \
      uint item = item_of(i * KEY_QUADS);                                  \
      if (!PREFETCH) held[u * vectors + i] = uvec4(0);                     \
      if (key < end && ((i + 1) * LANES * KEY_ITEMS <= dim || item < dim)) \
        held[u * vectors + i] = load_key_vector(operand, key, item);       \
    }                                                                      \
    if (CODES && key < end) held_scale[u] = load_key_scale(operand, key);  \
  }

void fetch_keys(uint first, uint end) {
  FETCH(k_held, k_scale, 0, K_VECTORS, K_DIM, first, end);
}

void fetch_values(uint first, uint end) {
  FETCH(v_held, v_scale, 1, V_VECTORS, V_DIM, first, end);
}

Address query_head(uint r) {
  return row_of(p.problem.own[0], row.x, row.y + min(r, rows - 1), row.z);
}

vec4 query_quad(Address head, uint quad) {
  uvec4 bits =
      load_unit(head + min(item_of(quad), (K_DIM - 1) / 4 * 4) * ITEM_BYTES, 4 * ITEM_BYTES);
  return item_of(quad) < K_DIM ? get_quad(bits, 0) * score_scale() : vec4(0);
}

void load_query(uint r) {
  Address head = query_head(r);
  [[unroll]] for (uint j = 0; j < K_QUADS; ++j)
    query[r * K_QUADS + j] = query_quad(head, j);
}

float streamed_score(uint key) {
  float sum = 0;
  [[dont_unroll]] for (uint first = 0; item_of(first) < K_DIM; first += KEY_QUADS) {
    uvec4 bits = load_key_vector(0, key, item_of(first));
    [[unroll]] for (uint j = 0; j < KEY_QUADS; ++j)
      sum += dot(query_quad(query_head(0), first + j), key_quad(bits, j));
  }
  return CODES ? sum * load_key_scale(0, key) : sum;
}

void accumulate_streamed(uint key, uint end) {
  float weight = weight_of(scores[0], maxima.x);
  sums.x += weight;
  if (CODES && key < end) weight *= load_key_scale(1, key);
  [[unroll]] for (uint first = 0; first < V_QUADS; first += KEY_QUADS) {
    [[dont_flatten]] if (key < end && item_of(first) < V_DIM) {
      uvec4 bits = load_key_vector(1, key, item_of(first));
      [[unroll]] for (uint j = 0; j < KEY_QUADS; ++j)
        results[first + j] = fma(vec4(weight), key_quad(bits, j), results[first + j]);
    }
  }
}

void score(uint first, uint end) {
  if (STREAMS) scores[0] = first < end ? streamed_score(first) : 0;
  if (FETCHES_LATE) fetch_keys(first, end);
  [[unroll]] for (uint u = 0; u < (STREAMS ? 0 : KEYS); ++u) {
    [[unroll]] for (uint r = 0; r < ROWS; ++r)
      scores[u * ROWS + r] = 0;
    [[unroll]] for (uint j = 0; j < K_QUADS; ++j) {
      vec4 key = key_quad(k_held[u * K_VECTORS + j / KEY_QUADS], j % KEY_QUADS);
      [[unroll]] for (uint i = 0; i < 4 * ROWS; ++i) {
        scores[u * ROWS + i / 4] =
            fma(query[i / 4 * K_QUADS + j][i % 4], key[i % 4], scores[u * ROWS + i / 4]);
      }
    }
    [[unroll]] for (uint r = 0; CODES && r < ROWS; ++r)
      scores[u * ROWS + r] *= k_scale[u];
  }
  if (PREFETCH) fetch_keys(first + p.splits * STEP, end);
  [[unroll]] for (uint i = 0; i < KEYS * ROWS; ++i) {
    [[unroll]] for (uint step = 1; step < LANES; step *= 2)
      scores[i] += subgroupShuffleXor(scores[i], step);
    uint key = first + i / ROWS * WAYS;
    scores[i] = masked(capped(scores[i]), row.y + min(i % ROWS, rows - 1), row.z, key);
    if (key >= end) scores[i] = -FLOAT_INFINITY;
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
      float factor = weight_of(maxima[r], tops[r]);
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
      weights[r] = weight_of(scores[u * ROWS + r], maxima[r]);
      sums[r] += weights[r];
      if (CODES) weights[r] *= v_scale[u];
    }
    [[unroll]] for (uint j = 0; j < V_QUADS; ++j) {
      vec4 value = key_quad(v_held[u * V_VECTORS + j / KEY_QUADS], j % KEY_QUADS);
      [[unroll]] for (uint r = 0; r < ROWS; ++r)
        results[r * V_QUADS + j] = fma(vec4(weights[r]), value, results[r * V_QUADS + j]);
    }
  }
}

void attend(uint first, uint end, uint steps) {
  [[unroll]] for (uint i = 0; i < ROWS * V_QUADS; ++i)
    results[i] = vec4(0);
  maxima = vec4(-FLOAT_MAX);
  sums = vec4(first_sum());
  [[unroll]] for (uint i = 0; i < KEYS * K_VECTORS; ++i)
    k_held[i] = uvec4(0);
  [[unroll]] for (uint i = 0; i < KEYS * V_VECTORS; ++i)
    v_held[i] = uvec4(0);
  [[unroll]] for (uint u = 0; u < KEYS; ++u)
    k_scale[u] = v_scale[u] = 0;
  if (PREFETCH) fetch_keys(first, end);
  if (PREFETCH) fetch_values(first, end);
  [[dont_unroll]] for (; steps > 0; --steps, first += p.splits * STEP) {
    score(first, end);
    raise_maxima();
    if (FETCHES_LATE) fetch_values(first, end);
    if (STREAMS) accumulate_streamed(first, end);
    if (!STREAMS) accumulate();
    if (PREFETCH) fetch_values(first + p.splits * STEP, end);
  }
}

// Merges the ways, and stores the rows if they are `real`. The loop stays a loop, because fetching
// code that runs once takes longer than running it.
void finish(uint team, bool real, uint split) {
  uint first_team = team - team % WAYS;
  if (lane == 0) team_maxima[team] = maxima;
  barrier();
  vec4 tops = maxima;
  for (uint way = 0; way < WAYS; ++way) tops = max(tops, team_maxima[first_team + way]);
  vec4 factors = exp2((maxima - tops) * TO_BASE_2);
  [[dont_unroll]] for (uint r = 0; r < ROWS; ++r) {
    if (lane == 0) team_sums[team] = sums.x * factors.x;
    [[unroll]] for (uint j = 0; j < V_QUADS; ++j) {
      if (item_of(j) < V_DIM)
        staged[team * HEAD_QUADS + item_of(j) / 4] = floatBitsToUint(results[j] * factors.x);
    }
    barrier();
    [[dont_unroll]] for (uint quad = team % WAYS * LANES + lane;
                         real && r < rows && quad < HEAD_QUADS; quad += WAYS * LANES) {
      vec4 total = vec4(0);
      float sum = 0;
      for (uint way = 0; way < WAYS; ++way) {
        sum += team_sums[first_team + way];
        total += uintBitsToFloat(staged[(first_team + way) * HEAD_QUADS + quad]);
      }
      store_part(row + uvec3(0, r, 0), split, quad, Part(total, tops.x, sum));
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
  uint index;
  if (!find_index(index)) return;
  if (!MERGES && p.sharers > 0) {
    merge_splits(index);
    return;
  }
  uint thread = THREAD_INDEX(LANES > 1);
  uint team = thread / LANES;
  lane = thread % LANES;

  // The grid is [sequence, bundle of units, split, head]; a unit is ROWS query heads of a token.
  uint heads = p.query_heads / p.group;
  uint token_units = ceil_div(p.group, ROWS);
  uint bundles = ceil_div(p.own_rows * token_units, TEAMS / WAYS);
  uint split = index / heads % p.splits;
  uint bundle = index / heads / p.splits;
  // The last tokens have the most to do, so they start first.
  uint unit = (bundles - 1 - bundle % bundles) * (TEAMS / WAYS) + team / WAYS;
  uint first_member = unit % token_units * ROWS;
  row = uvec3(bundle / bundles, index % heads * p.group + first_member,
              min(unit / token_units, p.own_rows - 1));
  rows = p.group - first_member;
  [[unroll]] for (uint r = 0; r < (STREAMS ? 0 : ROWS); ++r)
    load_query(r);

  find_keys(row.x, index % heads);
  uvec2 keys = keys_of(row.z) + uvec2(split * STEP, 0);
  uint steps = ceil_div(max(keys.x, keys.y) - keys.x, p.splits * STEP);
  attend(keys.x + team % WAYS, keys.y, LANES > 1 ? subgroupMax(steps) : steps);
  bool real = unit < p.own_rows * token_units;
  finish(team, real, split);
  if (!MERGES) return;
  if (is_last_split(bundle * heads + index % heads) && real)
    merge_rows(row, min(rows, ROWS), thread % (WAYS * LANES), WAYS * LANES);
}
