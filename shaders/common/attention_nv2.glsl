// Attention for many tokens on NVIDIA's workgroup-wide matrices. See attention_tiles.glsl.
//
// A row's maximum and sum are matrices whose columns are all alike, which the compiler holds once.
#include "base.glsl"

#include "attention_tiles.glsl"
#include "nv2.glsl"

layout(constant_id = 10) const uint UNROLL = 1;
layout(constant_id = 11) const uint MODE = 0;

#define Scores Matrix(float, TILE_TOKENS, TILE_KEYS, gl_MatrixUseAccumulator)
#define Results Matrix(float, TILE_TOKENS, V_PADDED, gl_MatrixUseAccumulator)
#define Weights Matrix(Element, TILE_TOKENS, TILE_KEYS, gl_MatrixUseA)

#define GATHERED(dim, key)                                                                       \
  sliceTensorLayoutNV(setTensorLayoutDimensionNV(createTensorLayoutNV(2), p.gathered, dim), key, \
                      TILE_KEYS, 0, dim)
// Masking the stride tells the compiler that lines are aligned.
#define TOKENS(dim, padded, stride)                                                                \
  sliceTensorLayoutNV(                                                                             \
      setTensorLayoutStrideNV(                                                                     \
          setTensorLayoutDimensionNV(                                                              \
              createTensorLayoutNV(2, gl_CooperativeMatrixClampModeConstantNV), tile.tokens, dim), \
          (stride) & ~7u, 1),                                                                      \
      0, TILE_TOKENS, 0, padded)

float larger(const in float a, const in float b) {
  return max(a, b);
}

float added(const in float a, const in float b) {
  return a + b;
}

float either(const in float a, const in float b) {
  return a;
}

float larger_element(const in uint row, const in uint column, const in float a, const in float b) {
  return max(a, b);
}

float capped_element(const in uint row, const in uint column, const in float score) {
  return capped(score);
}

// `ahead` is how far the first token's own key lies past the first of these keys.
float masked(const in uint row, const in uint column, const in float score, const in int ahead,
             const in int window) {
  return uint(ahead + int(row) - int(column)) < uint(window) ? score : -FLOAT_INFINITY;
}

float weight(const in uint row, const in uint column, const in float score, const in float top) {
  return exp2(score - top);
}

float normalized(const in uint row, const in uint column, const in float total,
                 const in float sum) {
  return total * normalizer(sum);
}

Tile tile;
Matrix(Element, TILE_TOKENS, K_PADDED, gl_MatrixUseA) query;
Scores maxima;
Scores sums;
Results results;

void attend(uint key, bool partly_seen) {
  Matrix(Element, K_PADDED, TILE_KEYS, gl_MatrixUseB) keys;
  coopMatLoadTensorNV(keys, Elements(tile.k).values, 0, GATHERED(K_PADDED, key),
                      createTensorViewNV(2, false, 1, 0));
  Matrix(Element, TILE_KEYS, V_PADDED, gl_MatrixUseB) values;
  if ((MODE & 1) != 0)
    coopMatLoadTensorNV(values, Elements(tile.v).values, 0, GATHERED(V_PADDED, key));
  Scores scores = coopMatMulAdd(query, keys, Scores(0)) * score_scale();
  if (CAPPED) coopMatPerElementNV(scores, scores, capped_element);
  if (partly_seen)
    coopMatPerElementNV(scores, scores, masked, tile.band.own + int(tile.token) - int(key),
                        tile.band.window);

  Scores tops, factors, new_sums;
  coopMatReduceNV(tops, scores, gl_CooperativeMatrixReduceRowNV, larger);
  coopMatPerElementNV(tops, tops, larger_element, maxima);
  coopMatPerElementNV(factors, maxima, weight, tops);
  coopMatPerElementNV(scores, scores, weight, tops);
  maxima = tops;
  Weights weights = Weights(scores);
  if ((MODE & 2) != 0) {
    sums = coopMatMulAdd(weights, Matrix(Element, TILE_KEYS, TILE_KEYS, gl_MatrixUseB)(1),
                         sums * factors);
  } else {
    coopMatReduceNV(new_sums, scores, gl_CooperativeMatrixReduceRowNV, added);
    sums = sums * factors + new_sums;
  }

  Results spread;
  coopMatReduceNV(spread, factors, gl_CooperativeMatrixReduceRowNV, either);
  if ((MODE & 1) == 0)
    coopMatLoadTensorNV(values, Elements(tile.v).values, 0, GATHERED(V_PADDED, key));
  results = coopMatMulAdd(weights, values, results * spread);
}

void main() {
  if (!find_tile(tile)) return;
  coopMatLoadTensorNV(query, Elements(query_of(tile.sequence, tile.token, tile.query_head)).values,
                      0, TOKENS(K_DIM, K_PADDED, uint(p.q.token) / 2));
  maxima = Scores(-FLOAT_MAX);
  sums = Scores(tile.band.faulty ? FLOAT_NAN : 0);
  results = Results(0);

  // Every token sees all the keys between these two.
  uint seen_from = keys_of(tile.band, tile.token + tile.tokens - 1).x;
  uint seen_to = keys_of(tile.band, tile.token).y;
  uint key = tile.first_key;
  [[dont_unroll]] while (key < tile.end_key) {
    [[dont_unroll]] while (key >= seen_from && key + UNROLL * TILE_KEYS < seen_to) {
      [[unroll]] for (uint i = 0; i < UNROLL; ++i, key += TILE_KEYS)
        attend(key, false);
    }
    attend(key, true);
    key += TILE_KEYS;
  }

  Results spread;
  coopMatReduceNV(spread, sums, gl_CooperativeMatrixReduceRowNV, either);
  coopMatPerElementNV(results, results, normalized, spread);
  STORE_ROUNDED(results, TILE_TOKENS, V_PADDED,
                result_of(result_row(tile.sequence, tile.token, tile.query_head)),
                TOKENS(V_DIM, V_PADDED, p.heads * p.group * V_DIM));
}
