// The matrix product on NVIDIA's workgroup-wide cooperative matrices of a 16-bit `Element`, for
// which the compiler does the staging and the pipelining. See matmul.glsl. Offsets within a
// tensor layout have 32 bits, so each matrix is under 2 GiB.
#include "base.glsl"
#include "matmul.glsl"
#include "nv2.glsl"

layout(constant_id = 10) const uint UNROLL = 4;
layout(constant_id = 11) const uint FIXED = 0;
layout(constant_id = 12) const uint MODE = 0;
#define A_STRIDE (FIXED != 0 ? FIXED : p.a_stride)
#define B_STRIDE (FIXED != 0 ? FIXED : p.b_stride)

#define Sums(type) Matrix(type, TILE_M, TILE_N, gl_MatrixUseAccumulator)

// Masking the stride tells the compiler that lines are aligned, so that it moves whole vectors.
#define LAYOUT(clamp, lines, length, stride)                                                     \
  setTensorLayoutStrideNV(                                                                       \
      setTensorLayoutDimensionNV(createTensorLayoutNV(2, clamp), lines, length), (stride) & ~7u, \
      1)

#define LOAD(matrix, base, stride, clamp, transposed, row, rows, row_end, column, columns,         \
             column_end)                                                                           \
  if (transposed) {                                                                                \
    coopMatLoadTensorNV(matrix, Elements(base).values, 0,                                          \
                        sliceTensorLayoutNV(LAYOUT(clamp, column_end, row_end, stride), column,    \
                                            columns, row, rows),                                   \
                        createTensorViewNV(2, false, 1, 0));                                       \
  } else {                                                                                         \
    coopMatLoadTensorNV(matrix, Elements(base).values, 0,                                          \
                        sliceTensorLayoutNV(LAYOUT(clamp, row_end, column_end, stride), row, rows, \
                                            column, columns));                                     \
  }

#define STEP(clamp, k)                                                                \
  {                                                                                   \
    Matrix(Element, TILE_M, TILE_K, gl_MatrixUseA) a;                                 \
    Matrix(Element, TILE_K, TILE_N, gl_MatrixUseB) b;                                 \
    LOAD(a, p.a, A_STRIDE, clamp, !A_ALONG_K, m, TILE_M, p.m, k, TILE_K, tile.k_end); \
    LOAD(b, p.b, B_STRIDE, clamp, B_ALONG_K, k, TILE_K, tile.k_end, n, TILE_N, p.n);  \
    sums = coopMatMulAdd(a, b, sums);                                                 \
  }

#define TILE_OF(clamp, lines, stride) \
  sliceTensorLayoutNV(LAYOUT(clamp, lines, p.n, stride), m, TILE_M, n, TILE_N)

float store_one(const in uint row, const in uint column, const in float x, const in uint m,
                const in uint n) {
  if (m + row < p.m && n + column < p.n)
    store_float(element(p.result, m + row, p.result_stride, 0, 2), n + column, x);
  return x;
}

void main() {
  Tile tile = own_tile();
  if (tile.surplus) return;
  uint m = tile.m & ~7u;
  uint n = tile.n & ~7u;
  uint k = tile.k_begin & ~7u;
  Sums(float) sums = Sums(float)(0);

  // Unchecked loads are much quicker.
  if (FIXED != 0) {
    k = 0;
    tile.k_end = FIXED;
  }
  if (UNROLL == 0) {
    for (; k < tile.k_end; k += TILE_K) STEP(gl_CooperativeMatrixClampModeUndefinedNV, k);
  } else if ((MODE & 1) != 0 || m + TILE_M <= p.m && n + TILE_N <= p.n) {
    [[dont_unroll]] for (uint rounds = (tile.k_end - k) / (UNROLL * TILE_K); rounds > 0; --rounds) {
      [[unroll]] for (uint i = 0; i < UNROLL; ++i, k += TILE_K) {
        STEP(gl_CooperativeMatrixClampModeUndefinedNV, k);
      }
    }
  }
  [[dont_unroll]] for (; (MODE & 1) == 0 && k < tile.k_end; k += TILE_K)
    STEP(gl_CooperativeMatrixClampModeConstantNV, k);

  if (ADDEND) {
    Sums(float) addend;
    uint lines = p.addend_stride == 0 ? 1 : p.m;
    coopMatLoadTensorNV(
        addend, Floats(p.addend).values, 0,
        TILE_OF(gl_CooperativeMatrixClampModeClampToEdgeNV, lines, max(p.addend_stride, p.n + 7)));
    sums += addend;
  }
  if (FLOAT_RESULT) {
    coopMatStoreTensorNV(sums, Floats(tile.result).values, 0,
                         TILE_OF(gl_CooperativeMatrixClampModeConstantNV, p.m, p.result_stride));
  } else if ((MODE & 2) != 0) {
    coopMatPerElementNV(sums, sums, store_one, m, n);
  } else {
    STORE_ROUNDED(sums, TILE_M, TILE_N, tile.result,
                  TILE_OF(gl_CooperativeMatrixClampModeConstantNV, p.m, p.result_stride));
  }
}
