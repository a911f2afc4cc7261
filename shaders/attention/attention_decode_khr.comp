// Attention for a few queries on KHR cooperative matrices of `Element`, which leave the time to the
// reads of the caches. See splits.glsl.
//
// A workgroup is one full subgroup. It has ROWS query heads of one token and one split of its keys,
// and takes a key for each thread at a step. Keys and values pass through shared memory in turn,
// while the next are fetched: with PREFETCH, both at once. Each thread turns its own key's scores
// into weights.
//
// Int8 codes become float16, which is exact, with their items in the order that is cheapest.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_shader_subgroup_vote : require
#include "matrices.glsl"
#include "splits.glsl"

const uint K_PADDED = (K_DIM + 31) / 32 * 32;
const uint V_PADDED = (V_DIM + 31) / 32 * 32;
const uint K_VECTORS = K_PADDED / KEY_ITEMS;
const uint V_VECTORS = V_PADDED / KEY_ITEMS;
const uint PASSES = (K_PADDED / 8 + THREADS - 1) / THREADS;  // over a head of the query
// In vectors, with padding to spread the lines over the banks.
const uint HEAD_LINE = (K_PADDED > V_PADDED ? K_PADDED : V_PADDED) / 8 + 1;
const uint SCORE_LINE = THREADS + 8;
const uint WEIGHT_LINE = THREADS / 8 + 1;
const uint RESULT_LINE = V_PADDED / 4 + 2;

shared uvec4 staged[THREADS * HEAD_LINE > SHAPE_M* RESULT_LINE ? THREADS * HEAD_LINE
                                                               : SHAPE_M * RESULT_LINE];
shared float scores[SHAPE_M * SCORE_LINE];
shared Element weights[SHAPE_M * WEIGHT_LINE * 8];
#include "merge.glsl"

uint lane;
uvec3 row;  // the first, as splits.glsl has it
uint rows;  // those that exist
uint last_key;
MatrixA query[K_PADDED / SHAPE_K];
Sums results[V_PADDED / SHAPE_N];
float query_scales[ROWS];
float own[ROWS];  // this thread's key's scores
float maxima[ROWS];
float sums[ROWS];  // of this thread's keys
uvec4 q_held[ROWS * PASSES];
uvec4 k_held[K_VECTORS];
uvec4 v_held[V_VECTORS];

// Lavapipe takes minutes to compile unrolled loops of matrices, so it gets a bound that it cannot
// foresee: there is always a sequence.
uint bound(uint dim) {
  return SOFTWARE ? dim * min(p.sequences, 1) : dim;
}

// Past the last key, and past the end of a head, the last is read again and gets no weight.
#define FETCH(held, operand, vectors, dim, first)                                       \
  [[unroll]] for (uint i = 0; i < vectors; ++i) {                                       \
    uint index = i * THREADS + lane;                                                    \
    held[i] = load_key_vector(operand, min(first + index / vectors, last_key),          \
                              min(index % vectors, (dim - 1) / KEY_ITEMS) * KEY_ITEMS); \
  }

// Codes 0 and 2, then 1 and 3: each is set into the mantissa of 1024, with its sign bit flipped.
uvec2 halves_of(uint codes) {
  // An instruction takes one constant, so the other must not look like one.
  uvec2 biased = uvec2(codes, codes >> 8) & 0x00FF00FFu ^ 0x64806480u * min(p.sequences, 1);
  return uvec2(packFloat2x16(unpackFloat2x16(biased.x) - 1152.0hf),
               packFloat2x16(unpackFloat2x16(biased.y) - 1152.0hf));
}

#define STAGE(held, vectors)                                                             \
  barrier();                                                                             \
  [[unroll]] for (uint i = 0; i < vectors; ++i) {                                        \
    uint index = i * THREADS + lane;                                                     \
    uint to = index / vectors * HEAD_LINE + index % vectors;                             \
    staged[to] = CODES ? uvec4(halves_of(held[i].x), halves_of(held[i].y)) : held[i];    \
    if (CODES) staged[to + vectors] = uvec4(halves_of(held[i].z), halves_of(held[i].w)); \
  }                                                                                      \
  barrier();

// Where STAGE puts a head's `octet`th eight items.
uint staged_octet(uint octet, uint vectors) {
  return CODES ? octet % 2 * vectors + octet / 2 : octet;
}

void fetch_query() {
  [[unroll]] for (uint i = 0; i < ROWS * PASSES; ++i) {
    Address head = row_of(p.problem.own[0], row.x, row.y + min(i / PASSES, rows - 1), row.z);
    q_held[i] = Vector(at(head, min(i % PASSES * THREADS + lane, (K_DIM - 1) / 8), 16)).value;
  }
}

// Beside codes, a power of two brings each head into float16's range. Rows of the matrices past
// ROWS hold anything, and reach no other row.
void stage_query() {
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    uvec4 vectors[PASSES];
    float largest = 0;
    [[unroll]] for (uint i = 0; i < PASSES; ++i) {
      vectors[i] = q_held[r * PASSES + i];
      largest =
          max(largest, max_of(max(abs(get_quad(vectors[i], 0)), abs(get_quad(vectors[i], 1)))));
    }
    uint exponent = CODES ? clamp(floatBitsToUint(subgroupMax(largest)) >> 23, 27, 240) - 13 : 127;
    query_scales[r] = score_scale() * uintBitsToFloat(exponent << 23);
    [[unroll]] for (uint i = 0; i < PASSES; ++i) {
      vec4 low = get_quad(vectors[i], 0) * uintBitsToFloat(254 - exponent << 23);
      vec4 high = get_quad(vectors[i], 1) * uintBitsToFloat(254 - exponent << 23);
      if (CODES)
        vectors[i] = uvec4(packHalf2x16(low.xz), packHalf2x16(low.yw), packHalf2x16(high.xz),
                           packHalf2x16(high.yw));
      uint octet = i * THREADS + lane;
      if (octet < K_PADDED / 8)
        staged[r * HEAD_LINE + staged_octet(octet, K_VECTORS)] =
            8 * octet < K_DIM ? vectors[i] : uvec4(0);
    }
  }
  barrier();
  [[unroll]] for (uint i = 0; i < bound(K_PADDED); i += SHAPE_K) {
    coopMatLoad(query[i / SHAPE_K], staged, i / 8, HEAD_LINE, BY_ROWS);
  }
}

void score() {
  [[unroll]] for (uint j = 0; j < THREADS; j += SHAPE_N) {
    Sums products = Sums(0);
    [[unroll]] for (uint i = 0; i < bound(K_PADDED); i += SHAPE_K) {
      MatrixB keys;
      coopMatLoad(keys, staged, j * HEAD_LINE + i / 8, HEAD_LINE, BY_COLUMNS);
      products = coopMatMulAdd(query[i / SHAPE_K], keys, products);
    }
    coopMatStore(products, scores, j, SCORE_LINE, BY_ROWS);
  }
  barrier();
}

void raise_maxima(float lift) {
  barrier();
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    float top = max(maxima[r], subgroupMax(own[r] + lift));
    float factor = weight_of(maxima[r], top);
    maxima[r] = top;
    sums[r] *= factor;
    scores[r * SCORE_LINE + lane] = factor;
  }
  barrier();
  Sums factors;
  coopMatLoad(factors, scores, 0, SCORE_LINE, BY_ROWS);
  [[unroll]] for (uint j = 0; j < bound(V_PADDED) / SHAPE_N; ++j)
    results[j] *= factors;
}

void weigh(uint key, float k_scale, float v_scale) {
  // A weight carries its value's scale, so the maximum does too, and keeps it within float16.
  float lift = CODES ? log2(max(v_scale, 1e-20)) : 0;
  bool behind = false;
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    own[r] = masked(capped(scores[r * SCORE_LINE + lane] * query_scales[r] * k_scale),
                    row.y + min(r, rows - 1), row.z, key);
    if (key > last_key) own[r] = -FLOAT_INFINITY;
    behind = behind || own[r] + lift - maxima[r] > SLACK;
  }
  [[dont_flatten]] if (subgroupAny(behind))
    raise_maxima(lift);
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    float weight = weight_of(own[r], maxima[r]);
    sums[r] += weight;
    weights[r * WEIGHT_LINE * 8 + lane] = Element(rounded_for(KEY_TYPE, weight * v_scale));
  }
}

void accumulate() {
  [[unroll]] for (uint i = 0; i < THREADS; i += SHAPE_K) {
    MatrixA left;
    coopMatLoad(left, weights, i, WEIGHT_LINE * 8, BY_ROWS);
    [[unroll]] for (uint j = 0; j < bound(V_PADDED); j += SHAPE_N) {
      MatrixB values;
      coopMatLoad(values, staged, i * HEAD_LINE + j / 8, HEAD_LINE, BY_ROWS);
      results[j / SHAPE_N] = coopMatMulAdd(left, values, results[j / SHAPE_N]);
    }
  }
}

vec2 fetch_scales(uint key) {
  return vec2(load_key_scale(0, min(key, last_key)), load_key_scale(1, min(key, last_key)));
}

void attend(uvec2 keys) {
  uint stride = p.splits * THREADS;
  last_key = keys.y - 1;
  FETCH(k_held, 0, K_VECTORS, K_DIM, keys.x);
  vec2 scales = fetch_scales(keys.x + lane);
  if (PREFETCH) FETCH(v_held, 1, V_VECTORS, V_DIM, keys.x);
  stage_query();
  [[dont_unroll]] for (uint first = keys.x; first < keys.y; first += stride) {
    STAGE(k_held, K_VECTORS);
    if (PREFETCH) {
      FETCH(k_held, 0, K_VECTORS, K_DIM, first + stride);
    } else {
      FETCH(v_held, 1, V_VECTORS, V_DIM, first);
    }
    score();
    weigh(first + lane, scales.x, scales.y);
    scales = fetch_scales(first + stride + lane);
    STAGE(v_held, V_VECTORS);
    if (PREFETCH) {
      FETCH(v_held, 1, V_VECTORS, V_DIM, first + stride);
    } else {
      FETCH(k_held, 0, K_VECTORS, K_DIM, first + stride);
    }
    accumulate();
  }
}

void finish(uint split) {
  barrier();
  [[unroll]] for (uint j = 0; j < bound(V_PADDED); j += SHAPE_N) {
    coopMatStore(results[j / SHAPE_N], staged, j / 4, RESULT_LINE, BY_ROWS);
  }
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    float sum = subgroupAdd(sums[r]);
    if (lane < 2) scores[2 * r + lane] = lane == 0 ? maxima[r] : sum;
  }
  barrier();
  [[dont_unroll]] for (uint i = lane; i < min(rows, ROWS) * HEAD_QUADS; i += THREADS) {
    uint r = i / HEAD_QUADS;
    uint quad = i % HEAD_QUADS;
    vec4 total =
        uintBitsToFloat(staged[r * RESULT_LINE + staged_octet(quad / 2, V_VECTORS) * 2 + quad % 2]);
    store_part(row + uvec3(0, r, 0), split, quad,
               Part(CODES ? total.xzyw : total, scores[2 * r], scores[2 * r + 1]));
  }
}

void main() {
  uint index;
  if (!find_index(index)) return;
  if (p.sharers > 0) {
    merge_splits(index);
    return;
  }
  // The grid is [sequence, token, split, head, ROWS of its query heads].
  uint heads = p.query_heads / p.group;
  uint token_units = ceil_div(p.group, ROWS);
  uint first_member = index % token_units * ROWS;
  uint head = index / token_units % heads;
  uint split = index / (token_units * heads) % p.splits;
  uint token = index / (token_units * heads * p.splits);
  row = uvec3(token / p.own_rows, head * p.group + first_member, token % p.own_rows);
  rows = p.group - first_member;
  lane = gl_LocalInvocationIndex & (THREADS - 1);

  fetch_query();
  find_keys(row.x, head);
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    maxima[r] = -FLOAT_MAX;
    sums[r] = first_sum();
  }
  [[unroll]] for (uint j = 0; j < bound(V_PADDED) / SHAPE_N; ++j)
    results[j] = Sums(0);
  uvec2 keys = keys_of(row.z) + uvec2(split * THREADS, 0);
  if (keys.x < keys.y) attend(keys);
  finish(split);
}
