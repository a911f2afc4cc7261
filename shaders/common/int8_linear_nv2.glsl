// int8_linear on NVIDIA's workgroup-wide cooperative matrices. See int8_linear.glsl and nv2.glsl.
// Offsets within a tensor layout have 32 bits, so each matrix is under 2 GiB.
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "base.glsl"
#include "int8_linear.glsl"
#include "nv2.glsl"

layout(constant_id = 7) const uint TILE_K = 128;
layout(constant_id = 8) const uint UNROLL = 4;
layout(constant_id = 9) const bool ALIGNED_RESULT = true;  // rows start at multiples of 8 elements
layout(constant_id = 10) const uint MODE = 0;
layout(constant_id = 11) const uint FIXED = 0;
const uint TILE_PACKS = TILE_K / PACK_COLUMNS;
#define PACKS (FIXED != 0 ? FIXED / 32 : column_packs())

layout(buffer_reference, buffer_reference_align = 16) buffer Codes {
  int8_t values[];
};

#define Sums(type) Matrix(type, TILE_M, TILE_N, gl_MatrixUseAccumulator)

#define PACKED(clamp, rows, first, count, pack)                                                    \
  sliceTensorLayoutNV(                                                                             \
      setTensorLayoutDimensionNV(createTensorLayoutNV(4, clamp), ceil_div(rows, PACK_ROWS), PACKS, \
                                 PACK_ROWS, PACK_COLUMNS),                                         \
      first / PACK_ROWS, count / PACK_ROWS, pack, TILE_PACKS, 0, PACK_ROWS, 0, PACK_COLUMNS)
#define FLAT(clamp, rows, first, count, pack)                                                     \
  sliceTensorLayoutNV(                                                                            \
      setTensorLayoutDimensionNV(createTensorLayoutNV(2, clamp), rows, PACKS * 32), first, count, \
      pack * 32, TILE_K)

#define STEP(clamp, pack)                                                                          \
  {                                                                                                \
    Matrix(int8_t, TILE_M, TILE_K, gl_MatrixUseA) x;                                               \
    Matrix(int8_t, TILE_K, TILE_N, gl_MatrixUseB) w;                                               \
    if ((MODE & 4) != 0) {                                                                         \
      coopMatLoadTensorNV(x, Codes(p.x.codes).values, 0,                                           \
                          FLAT(clamp, p.m, corner.x, TILE_M, pack));                               \
      coopMatLoadTensorNV(w, Codes(p.w.codes).values, 0, FLAT(clamp, p.n, corner.y, TILE_N, pack), \
                          createTensorViewNV(2, false, 1, 0));                                     \
    } else {                                                                                       \
      coopMatLoadTensorNV(x, Codes(p.x.codes).values, 0,                                           \
                          PACKED(clamp, p.m, corner.x, TILE_M, pack),                              \
                          createTensorViewNV(4, false, 0, 2, 1, 3));                               \
      coopMatLoadTensorNV(w, Codes(p.w.codes).values, 0,                                           \
                          PACKED(clamp, p.n, corner.y, TILE_N, pack),                              \
                          createTensorViewNV(4, false, 1, 3, 0, 2));                               \
    }                                                                                              \
    sums = coopMatMulAdd(x, w, sums);                                                              \
  }

#define RESULT_TILE(clamp)                                                                      \
  sliceTensorLayoutNV(setTensorLayoutStrideNV(                                                  \
                          setTensorLayoutDimensionNV(createTensorLayoutNV(2, clamp), p.m, p.n), \
                          ALIGNED_RESULT ? p.result_stride & ~7u : p.result_stride, 1),         \
                      corner.x, TILE_M, corner.y, TILE_N)
#define STORE(clamp)                                                         \
  if (TYPE == FLOAT32) {                                                     \
    coopMatStoreTensorNV(y, Floats(p.result).values, 0, RESULT_TILE(clamp)); \
  } else                                                                     \
    STORE_ROUNDED(y, TILE_M, TILE_N, p.result, RESULT_TILE(clamp))

int store_one(const in uint row, const in uint column, const in int x, const in uint m,
              const in uint n) {
  store_result(uvec2(m, n), row, column, x);
  return x;
}

void main() {
  uvec2 corner;
  if (!find_tile(corner)) return;
  corner &= ~63u;
  load_terms(corner, 0);
  barrier();
  Sums(int) sums = Sums(int)(0);

  // Unchecked loads and stores are much quicker.
  bool inside = (MODE & 1) != 0 || corner.x + TILE_M <= p.m && corner.y + TILE_N <= p.n;
  uint pack = 0;
  if (UNROLL == 0) {
    for (; pack < PACKS; pack += TILE_PACKS) STEP(gl_CooperativeMatrixClampModeUndefinedNV, pack);
  } else if (inside) {
    [[dont_unroll]] for (uint rounds = PACKS / (UNROLL * TILE_PACKS); rounds > 0; --rounds) {
      [[unroll]] for (uint i = 0; i < UNROLL; ++i, pack += TILE_PACKS)
        STEP(gl_CooperativeMatrixClampModeUndefinedNV, pack);
    }
  }
  [[dont_unroll]] for (; (MODE & 1) == 0 && pack < PACKS; pack += TILE_PACKS)
    STEP(gl_CooperativeMatrixClampModeConstantNV, pack);

  if ((MODE & 2) != 0) {
    coopMatPerElementNV(sums, sums, store_one, corner.x, corner.y);
    return;
  }
  Sums(float) y = Sums(float)(sums);
  coopMatPerElementNV(y, y, corrected);
  if (inside) {
    STORE(gl_CooperativeMatrixClampModeUndefinedNV);
  } else {
    STORE(gl_CooperativeMatrixClampModeConstantNV);
  }
}
