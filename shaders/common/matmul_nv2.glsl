// The matrix product on NVIDIA's workgroup-wide cooperative matrices of a 16-bit `Element`, for
// which the compiler does the staging and the pipelining. See matmul.glsl. Offsets within a
// tensor layout have 32 bits, so each matrix is under 2 GiB.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_NV_cooperative_matrix2 : require
#include "base.glsl"
#include "matmul.glsl"

layout(constant_id = 10) const uint UNROLL = 4;

layout(buffer_reference, buffer_reference_align = 16) buffer Elements {
  Element values[];
};
layout(buffer_reference, buffer_reference_align = 16) buffer Floats {
  float values[];
};

#define Matrix(type, rows, columns, use) coopmat<type, gl_ScopeWorkgroup, rows, columns, use>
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

#define STEP(clamp, k)                                                                  \
  {                                                                                     \
    Matrix(Element, TILE_M, TILE_K, gl_MatrixUseA) a;                                   \
    Matrix(Element, TILE_K, TILE_N, gl_MatrixUseB) b;                                   \
    LOAD(a, p.a, p.a_stride, clamp, !A_ALONG_K, m, TILE_M, p.m, k, TILE_K, tile.k_end); \
    LOAD(b, p.b, p.b_stride, clamp, B_ALONG_K, k, TILE_K, tile.k_end, n, TILE_N, p.n);  \
    sums = coopMatMulAdd(a, b, sums);                                                   \
  }

#define TILE_OF(clamp, lines, stride) \
  sliceTensorLayoutNV(LAYOUT(clamp, lines, p.n, stride), m, TILE_M, n, TILE_N)

void main() {
  Tile tile = own_tile();
  if (tile.surplus) return;
  uint m = tile.m & ~7u;
  uint n = tile.n & ~7u;
  uint k = tile.k_begin & ~7u;
  Sums(float) sums = Sums(float)(0);

  // Unchecked loads are much quicker.
  if (m + TILE_M <= p.m && n + TILE_N <= p.n) {
    [[dont_unroll]] for (uint rounds = (tile.k_end - k) / (UNROLL * TILE_K); rounds > 0; --rounds) {
      [[unroll]] for (uint i = 0; i < UNROLL; ++i, k += TILE_K) {
        STEP(gl_CooperativeMatrixClampModeUndefinedNV, k);
      }
    }
  }
  [[dont_unroll]] for (; k < tile.k_end; k += TILE_K)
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
  } else {
    Sums(Element) rounded = Sums(Element)(sums);
    coopMatStoreTensorNV(rounded, Elements(tile.result).values, 0,
                         TILE_OF(gl_CooperativeMatrixClampModeConstantNV, p.m, p.result_stride));
  }
}
