// Attention for many tokens on NVIDIA's workgroup-wide matrices. See tiles.glsl.
//
// A row's maximum and sum are matrices whose columns are all alike, which the compiler holds once.
#include "tiles.glsl"

layout(buffer_reference, buffer_reference_align = 16) buffer Elements {
  Element values[];
};

#define Matrix(type, rows, columns, use) coopmat<type, gl_ScopeWorkgroup, rows, columns, use>
#define Scores Matrix(float, TILE_TOKENS, TILE_KEYS, gl_MatrixUseAccumulator)
#define Results Matrix(float, TILE_TOKENS, V_PADDED, gl_MatrixUseAccumulator)
#define Weights Matrix(Element, TILE_TOKENS, TILE_KEYS, gl_MatrixUseA)

#define GATHERED(dim, key)                                                                       \
  sliceTensorLayoutNV(setTensorLayoutDimensionNV(createTensorLayoutNV(2), p.gathered, dim), key, \
                      TILE_KEYS, 0, dim)
// Masking the stride tells the compiler that lines are aligned.
#define TOKENS(clamp, dim, padded, stride)                                              \
  sliceTensorLayoutNV(                                                                  \
      setTensorLayoutStrideNV(                                                          \
          setTensorLayoutDimensionNV(createTensorLayoutNV(2, clamp), tile.tokens, dim), \
          (stride) & ~7u, 1),                                                           \
      0, TILE_TOKENS, 0, padded)

float larger(const in float a, const in float b) {
  return max(a, b);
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
  return rounded_for(TYPE, total * normalizer(sum));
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
  Scores scores = coopMatMulAdd(query, keys, Scores(0)) * score_scale();
  if (CAPPED) coopMatPerElementNV(scores, scores, capped_element);
  if (partly_seen)
    coopMatPerElementNV(scores, scores, masked, tile.band.own + int(tile.token) - int(key),
                        tile.band.window);

  Scores tops, factors;
  coopMatReduceNV(tops, scores, gl_CooperativeMatrixReduceRowNV, larger);
  coopMatPerElementNV(tops, tops, larger_element, maxima);
  coopMatPerElementNV(factors, maxima, weight, tops);
  coopMatPerElementNV(scores, scores, weight, tops);
  maxima = tops;
  Weights weights = Weights(scores);
  sums = coopMatMulAdd(weights, Matrix(Element, TILE_KEYS, TILE_KEYS, gl_MatrixUseB)(1),
                       sums * factors);

  Results spread;
  coopMatReduceNV(spread, factors, gl_CooperativeMatrixReduceRowNV, either);
  coopMatLoadTensorNV(values, Elements(tile.v).values, 0, GATHERED(V_PADDED, key));
  results = coopMatMulAdd(weights, values, results * spread);
}

#define LOAD_QUERY(clamp)                                                                       \
  coopMatLoadTensorNV(query,                                                                    \
                      Elements(query_of(tile.sequence, tile.token, tile.query_head)).values, 0, \
                      TOKENS(clamp, K_DIM, K_PADDED, uint(p.q.token) / 2))
#define STORE_RESULTS(clamp)                                                                      \
  coopMatStoreTensorNV(                                                                           \
      narrow, Elements(result_of(result_row(tile.sequence, tile.token, tile.query_head))).values, \
      0, TOKENS(clamp, V_DIM, V_PADDED, p.heads* p.group* V_DIM))

void main() {
  if (!find_tile(tile)) return;
  // Checked loads and stores move an element at a time.
  bool checked = tile.tokens < TILE_TOKENS || K_DIM < K_PADDED || V_DIM < V_PADDED;
  if (checked) {
    LOAD_QUERY(gl_CooperativeMatrixClampModeConstantNV);
  } else {
    LOAD_QUERY(gl_CooperativeMatrixClampModeUndefinedNV);
  }
  maxima = Scores(-FLOAT_MAX);
  sums = Scores(tile.band.faulty ? FLOAT_NAN : 0);
  results = Results(0);

  // The compiler stages operands well only in innermost loops. So one takes the keys that every
  // token sees, and another those before and after them.
  uint seen_from =
      ceil_div(keys_of(tile.band, tile.token + tile.tokens - 1).x, TILE_KEYS) * TILE_KEYS;
  uint seen = max(keys_of(tile.band, tile.token).y, seen_from) - seen_from;
  seen -= seen % (UNROLLED_TILES * TILE_KEYS);
  [[dont_unroll]] for (uint key = seen_from; key < seen_from + seen;) {
    [[unroll]] for (uint i = 0; i < UNROLLED_TILES; ++i, key += TILE_KEYS)
      attend(key, false);
  }
  [[dont_unroll]] for (uint key = tile.first_key; key + seen < tile.end_key; key += TILE_KEYS) {
    attend(key < seen_from ? key : key + seen, true);
  }

  Results spread;
  coopMatReduceNV(spread, sums, gl_CooperativeMatrixReduceRowNV, either);
  coopMatPerElementNV(results, results, normalized, spread);
  // There is no bfloat16 accumulator, so the results leave as a left operand.
  Matrix(Element, TILE_TOKENS, V_PADDED, gl_MatrixUseA) narrow =
      Matrix(Element, TILE_TOKENS, V_PADDED, gl_MatrixUseA)(results);
  if (checked) {
    STORE_RESULTS(gl_CooperativeMatrixClampModeConstantNV);
  } else {
    STORE_RESULTS(gl_CooperativeMatrixClampModeUndefinedNV);
  }
}
