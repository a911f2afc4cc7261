// Attention for many tokens on KHR cooperative matrices. See tiles.glsl.
//
// Each full subgroup has SHAPE_M tokens. Which lane holds which element of a matrix is the driver's
// secret, so scores go through shared memory to a thread for each token, which keeps its softmax.
#include "tiles.glsl"

#include "matrices.glsl"

layout(buffer_reference, buffer_reference_align = 16) buffer Vectors {
  uvec4 values[];
};

// TILE_KEYS is 32, which divides the padded head sizes. One more vector pads each line.
const uint FLOAT_LINE = TILE_KEYS / 4 + 1;
const uint ELEMENT_LINE = TILE_KEYS / 8 + 1;

shared vec4 floats[TILE_TOKENS * FLOAT_LINE];
shared uvec4 elements[TILE_TOKENS * ELEMENT_LINE];

Tile tile;
MatrixA query[K_PADDED / SHAPE_K];
Sums results[V_PADDED / SHAPE_N];
float maximum;
float sum;

#define OWN_FLOATS(column)                                                 \
  floats, gl_SubgroupID * SHAPE_M * FLOAT_LINE + (column) / 4, FLOAT_LINE, \
      gl_CooperativeMatrixLayoutRowMajor
#define OWN_ELEMENTS(column)                                                     \
  elements, gl_SubgroupID * SHAPE_M * ELEMENT_LINE + (column) / 8, ELEMENT_LINE, \
      gl_CooperativeMatrixLayoutRowMajor

void load_query(uint token) {
  Address head = query_of(tile.sequence, tile.token + min(token, tile.tokens - 1), tile.query_head);
  [[unroll]] for (uint first = 0; first < bound(K_PADDED); first += TILE_KEYS) {
    for (uint i = 0; token < TILE_TOKENS && i < TILE_KEYS / 8; ++i) {
      uvec4 vector = Vectors(head).values[min(first / 8 + i, K_DIM / 8 - 1)];
      elements[token * ELEMENT_LINE + i] = first + 8 * i < K_DIM ? vector : uvec4(0);
    }
    barrier();
    [[unroll]] for (uint i = 0; i < TILE_KEYS; i += SHAPE_K)
      coopMatLoad(query[(first + i) / SHAPE_K], OWN_ELEMENTS(i));
    barrier();
  }
}

void score(uint key) {
  [[unroll]] for (uint j = 0; j < TILE_KEYS; j += SHAPE_N) {
    Sums scores = Sums(0);
    [[unroll]] for (uint i = 0; i < bound(K_PADDED); i += SHAPE_K) {
      MatrixB keys;
      coopMatLoad(keys, Vectors(at(tile.k, key + j, 2 * K_PADDED)).values, i / 8, K_PADDED / 8,
                  gl_CooperativeMatrixLayoutColumnMajor);
      scores = coopMatMulAdd(query[i / SHAPE_K], keys, scores);
    }
    coopMatStore(scores, OWN_FLOATS(j));
  }
}

// Turns a token's scores into weights, and leaves the factor for its results in their place.
void weigh(uint token, uint key) {
  uvec2 seen = keys_of(tile.band, tile.token + token);
  vec4 scores[TILE_KEYS / 4];
  float top = maximum;
  [[unroll]] for (uint q = 0; q < TILE_KEYS / 4; ++q) {
    vec4 raw = floats[token * FLOAT_LINE + q] * score_scale();
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      scores[q][i] = key + 4 * q + i - seen.x < seen.y - seen.x ? capped(raw[i]) : -FLOAT_INFINITY;
      if (MASKED && !is_shown(key + 4 * q + i)) scores[q][i] = -FLOAT_INFINITY;
    }
    top = max(top, max_of(scores[q]));
  }
  float factor = exp2(maximum - top);
  maximum = top;
  sum *= factor;
  uvec4 vector = uvec4(0);
  [[unroll]] for (uint q = 0; q < TILE_KEYS / 4; ++q) {
    vec4 weights = exp2(scores[q] - top);
    sum += sum_of(weights);
    set_quad(vector, q % 2, weights);
    if (q % 2 == 1) elements[token * ELEMENT_LINE + q / 2] = vector;
    if (q < SHAPE_N / 4) floats[token * FLOAT_LINE + q] = vec4(factor);
  }
}

void accumulate(uint key) {
  Sums factors;
  coopMatLoad(factors, OWN_FLOATS(0));
  [[unroll]] for (uint j = 0; j < bound(V_PADDED) / SHAPE_N; ++j)
    results[j] *= factors;
  [[unroll]] for (uint i = 0; i < TILE_KEYS; i += SHAPE_K) {
    MatrixA weights;
    coopMatLoad(weights, OWN_ELEMENTS(i));
    [[unroll]] for (uint j = 0; j < bound(V_PADDED); j += SHAPE_N) {
      MatrixB values;
      coopMatLoad(values, Vectors(at(tile.v, key + i, 2 * V_PADDED)).values, j / 8, V_PADDED / 8,
                  gl_CooperativeMatrixLayoutRowMajor);
      results[j / SHAPE_N] = coopMatMulAdd(weights, values, results[j / SHAPE_N]);
    }
  }
}

void store_results(uint token) {
  Address head = result_of(result_row(tile.sequence, tile.token + token, tile.query_head));
  [[unroll]] for (uint first = 0; first < bound(V_PADDED); first += TILE_KEYS) {
    [[unroll]] for (uint j = 0; j < TILE_KEYS; j += SHAPE_N)
      coopMatStore(results[(first + j) / SHAPE_N], OWN_FLOATS(j));
    barrier();
    for (uint q = 0; token < tile.tokens && q < min(TILE_KEYS, V_DIM - first) / 4; ++q) {
      store_quad(head, first / 4 + q, V_DIM, floats[token * FLOAT_LINE + q] * normalizer(sum));
    }
    barrier();
  }
}

void main() {
  if (!find_tile(tile)) return;
  uint token = gl_LocalInvocationIndex;
  load_query(token);
  maximum = -FLOAT_MAX;
  sum = tile.band.faulty ? FLOAT_NAN : 0;
  [[unroll]] for (uint j = 0; j < bound(V_PADDED) / SHAPE_N; ++j)
    results[j] = Sums(0);
  for (uint key = tile.first_key; key < tile.end_key; key += TILE_KEYS) {
    score(key);
    barrier();
    if (token < TILE_TOKENS) weigh(token, key);
    barrier();
    accumulate(key);
    barrier();
  }
  store_results(token);
}
