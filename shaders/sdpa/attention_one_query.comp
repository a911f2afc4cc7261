// Attention for one query of each head, as in decoding.
//
// A workgroup takes ROWS query heads that share their keys. A team of LANES threads reads a key and
// its value, a vector each, and every team keeps an online softmax over the keys that fall to it.
// With `splits`, so many workgroups take turns over the steps, and a second dispatch merges their
// parts. That is this kernel too, so that a growing cache never needs another pipeline.
#include "../common/interface.h"

BEGIN_FAMILY(one_query);

BEGIN_CONSTANTS;
CONSTANT(3, uint, K_DIM, 64);
CONSTANT(4, uint, V_DIM, 64);
CONSTANT(5, uint, MASK_TYPE, ABSENT);
CONSTANT(6, uint, QUERY_HEADS, 1);
CONSTANT(7, uint, GROUP, 1);  // query heads for each head of the keys
CONSTANT(8, uint, ROWS, 1);   // divides GROUP, and is at most LANES
CONSTANT(9, uint, LANES, 8);
END_CONSTANTS;

const uint TEAM_KEYS = 4;  // in a step

// Rows are whole aligned vectors, with zeros past the head's size. Strides go by sequence, head and
// key, and count vectors, or the mask's elements.
struct Parameters {
  Address q;
  Address k;
  Address v;
  Address mask;
  Address result;       // contiguous [sequence, query head, V_DIM]
  Address log_sum_exp;  // contiguous [sequence, query head]
  Address parts;        // float32 [sequence, query head, split, V_DIM + 2]
  uint q_strides[2];
  uint k_strides[3];
  uint v_strides[3];
  uint mask_strides[3];
  uint first_group;
  uint end_group;
  uint keys;
  uint splits;
  uint merging;
  float scale;
};
SHADER(attention_one_query, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/floats.glsl"
#include "softmax.glsl"

PUSH_CONSTANTS(Parameters);

const uint TEAMS = THREADS / LANES;
const uint STEP = TEAMS * TEAM_KEYS;
// One more vector for each team spreads the teams over the banks.
const uint TEAM_LINE = (ROWS > VECTOR_QUADS ? ROWS : VECTOR_QUADS) * LANES + 1;

// Each lane's share of the products with its team's keys, and in the end of the results.
shared vec4 shares[TEAMS * TEAM_LINE];
shared vec4 team_scores[TEAMS * ROWS];
shared vec2 team_softmaxes[TEAMS];

uint team;
uint lane;
vec4 queries[ROWS * VECTOR_QUADS];
vec4 results[ROWS * VECTOR_QUADS];
vec2 softmaxes[ROWS];  // the maximum, and the sum of the weights

Address head_address(Address base, uint sequence, uint sequence_stride, uint head, uint head_stride,
                     uint unit) {
  return base + (uint64_t(sequence) * sequence_stride + uint64_t(head) * head_stride) * unit;
}

// A lane past the head's end reads the first vector, and counts for nothing.
uint lane_bytes(uint dim) {
  return lane * VECTOR_ITEMS < dim ? 16 * lane : 0;
}

Address part_address(uint row, uint split, uint item) {
  return p.parts + ((uint64_t(row) * p.splits + split) * (V_DIM + 2) + item) * 4;
}

void take_step(Address k, Address v, Address mask, uint first_key) {
  uvec4 keys;
  uvec4 k_held[TEAM_KEYS], v_held[TEAM_KEYS];
  vec4 bias = vec4(0);
  [[unroll]] for (uint u = 0; u < TEAM_KEYS; ++u) {
    keys[u] = first_key + team + u * TEAMS;
    uint64_t key = min(keys[u], p.keys - 1);
    k_held[u] = Vector(k + key * p.k_strides[2] * 16).value;
    v_held[u] = Vector(v + key * p.v_strides[2] * 16).value;
    if (MASK_TYPE != ABSENT) bias[u] = load_float(MASK_TYPE, mask, uint(key) * p.mask_strides[2]);
  }
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    vec4 products = vec4(0);
    [[unroll]] for (uint i = 0; i < TEAM_KEYS * VECTOR_QUADS; ++i) {
      products[i / VECTOR_QUADS] += dot(queries[r * VECTOR_QUADS + i % VECTOR_QUADS],
                                        get_quad(k_held[i / VECTOR_QUADS], i % VECTOR_QUADS));
    }
    shares[team * TEAM_LINE + lane * ROWS + r] = products;
  }
  barrier();
  if (lane < ROWS) {
    vec4 products = vec4(0);
    for (uint i = 0; i * VECTOR_ITEMS < K_DIM; ++i)
      products += shares[team * TEAM_LINE + i * ROWS + lane];
    team_scores[team * ROWS + lane] =
        mix(vec4(-FLOAT_INFINITY), products * p.scale + bias, lessThan(keys, uvec4(p.keys)));
  }
  barrier();
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    vec4 scores = team_scores[team * ROWS + r];
    float top = max(softmaxes[r].x, max_of(scores));
    float factor = weight_of(softmaxes[r].x, top);
    softmaxes[r] = vec2(top, softmaxes[r].y * factor);
    [[unroll]] for (uint quad = 0; quad < VECTOR_QUADS; ++quad)
      results[r * VECTOR_QUADS + quad] *= factor;
    [[unroll]] for (uint u = 0; u < TEAM_KEYS; ++u) {
      float weight = weight_of(scores[u], top);
      softmaxes[r].y += weight;
      [[unroll]] for (uint quad = 0; quad < VECTOR_QUADS; ++quad)
        results[r * VECTOR_QUADS + quad] += weight * get_quad(v_held[u], quad);
    }
  }
}

// A part's maximum, its sum of weights and one item of its result: a split's, or else a team's.
vec3 load_part(bool of_split, uint row, uint part, uint item) {
  if (!of_split) return vec3(team_softmaxes[part], shares[part * TEAM_LINE + item / 4][item % 4]);
  return vec3(Float(part_address(row, part, V_DIM)).value,
              Float(part_address(row, part, V_DIM + 1)).value,
              Float(part_address(row, part, item)).value);
}

void merge(bool of_splits, uint row, uint split) {
  const uint IN_FLIGHT = 8;
  uint parts = of_splits ? p.splits : TEAMS;
  for (uint item = gl_LocalInvocationIndex; item < V_DIM; item += THREADS) {
    vec3 whole = vec3(-FLOAT_MAX, 0, 0);
    [[dont_unroll]] for (uint first = 0; first < parts; first += IN_FLIGHT) {
      vec3 held[IN_FLIGHT];
      float top = whole.x;
      [[unroll]] for (uint i = 0; i < IN_FLIGHT; ++i) {
        held[i] = load_part(of_splits, row, min(first + i, parts - 1), item);
        top = max(top, held[i].x);
      }
      whole = vec3(top, whole.yz * weight_of(whole.x, top));
      [[unroll]] for (uint i = 0; i < IN_FLIGHT; ++i)
        whole.yz += first + i < parts ? held[i].yz * weight_of(held[i].x, top) : vec2(0);
    }
    if (of_splits || p.splits == 1) {
      store_float(at(p.result, row, V_DIM * ITEM_BYTES), item, whole.z * normalizer(whole.y));
      if (item == 0) Float(at(p.log_sum_exp, row, 4)).value = log_sum_exp(whole.x, whole.y);
    } else {
      Float(part_address(row, split, item)).value = whole.z;
      if (item == 0) Float(part_address(row, split, V_DIM)).value = whole.x;
      if (item == 0) Float(part_address(row, split, V_DIM + 1)).value = whole.y;
    }
  }
}

void main() {
  uint index = p.first_group + group_index();
  if (index >= p.end_group) return;
  if (p.merging != 0) {
    merge(true, index, 0);
    return;
  }
  team = gl_LocalInvocationIndex / LANES;
  lane = gl_LocalInvocationIndex % LANES;
  // The grid is [sequence, split, ROWS of the query heads].
  uint head = index % (QUERY_HEADS / ROWS) * ROWS;
  uint split = index / (QUERY_HEADS / ROWS) % p.splits;
  uint sequence = index / (QUERY_HEADS / ROWS) / p.splits;
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    Address q = head_address(p.q, sequence, p.q_strides[0], head + r, p.q_strides[1], 16);
    uvec4 vector = Vector(q + lane_bytes(K_DIM)).value;
    [[unroll]] for (uint quad = 0; quad < VECTOR_QUADS; ++quad) {
      queries[r * VECTOR_QUADS + quad] = get_quad(vector, quad);
      results[r * VECTOR_QUADS + quad] = vec4(0);
    }
    softmaxes[r] = vec2(-FLOAT_MAX, 0);
  }
  Address k = head_address(p.k, sequence, p.k_strides[0], head / GROUP, p.k_strides[1], 16);
  Address v = head_address(p.v, sequence, p.v_strides[0], head / GROUP, p.v_strides[1], 16);
  Address mask = head_address(p.mask, sequence, p.mask_strides[0], head + min(lane, ROWS - 1),
                              p.mask_strides[1], MASK_TYPE == FLOAT32 ? 4 : 2);
  [[dont_unroll]] for (uint key = split * STEP; key < p.keys; key += p.splits * STEP)
    take_step(k + lane_bytes(K_DIM), v + lane_bytes(V_DIM), mask, key);

  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    if (r > 0) barrier();
    [[unroll]] for (uint quad = 0; quad < VECTOR_QUADS; ++quad)
      shares[team * TEAM_LINE + lane * VECTOR_QUADS + quad] = results[r * VECTOR_QUADS + quad];
    if (lane == 0) team_softmaxes[team] = softmaxes[r];
    barrier();
    merge(false, sequence * QUERY_HEADS + head + r, split);
  }
}
#endif
