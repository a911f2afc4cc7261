// The matrix product on KHR cooperative matrices of a 16-bit `Element`. See matmul.glsl.
//
// Four full subgroups each sum a quarter of the tile, as SPAN x SPAN matrices of the device's
// own shape.
// Operands pass through shared memory in the order that they have in global memory.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "base.glsl"
#include "matmul.glsl"

layout(constant_id = 10) const uint SHAPE_M = 16;
layout(constant_id = 11) const uint SHAPE_N = 16;
layout(constant_id = 12) const uint SHAPE_K = 16;
const uint SPAN = TILE_M / SHAPE_M / 2;

#define MatrixA coopmat<Element, gl_ScopeSubgroup, SHAPE_M, SHAPE_K, gl_MatrixUseA>
#define MatrixB coopmat<Element, gl_ScopeSubgroup, SHAPE_K, SHAPE_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>

// Vectors in a staged line. One more pads each, to spread the lines over the banks.
const uint A_LINE = (A_ALONG_K ? TILE_K : TILE_M) / 8;
const uint B_LINE = (B_ALONG_K ? TILE_K : TILE_N) / 8;
const uint A_VECTORS = TILE_M * TILE_K / 8;
const uint B_VECTORS = TILE_N * TILE_K / 8;
const uint SHAPE_QUADS = SHAPE_M * SHAPE_N / 4;

shared uvec4 staged_a[A_VECTORS / A_LINE * (A_LINE + 1)];
shared uvec4 staged_b[B_VECTORS / B_LINE * (B_LINE + 1)];
shared vec4 finished[4 * SHAPE_QUADS];

uvec4 fetched_a[A_VECTORS / THREADS];
uvec4 fetched_b[B_VECTORS / THREADS];

// The `index`th vector of one operand's step. Whatever lies past k is 0.
uvec4 fetch(Address base, uint stride, bool along_k, uint line_vectors, uint index, uvec2 start,
            uvec2 end) {
  uvec2 place =
      uvec2(index / line_vectors, index % line_vectors * 8) + (along_k ? start : start.yx);
  if (any(greaterThanEqual(place, along_k ? end : end.yx))) return uvec4(0);
  uvec4 vector = Vector(element(base, place.x, stride, place.y, 2)).value;
  if (!along_k || place.y + 8 <= end.y) return vector;
  uvec4 low_halves = place.y + uvec4(0, 2, 4, 6);
  return vector & (uvec4(lessThan(low_halves, end.yyyy)) * 0xFFFFu |
                   uvec4(lessThan(low_halves + 1, end.yyyy)) * 0xFFFF0000u);
}

void fetch_step(Tile tile, uint k) {
  [[unroll]] for (uint i = 0; i < A_VECTORS / THREADS; ++i) {
    fetched_a[i] = fetch(p.a, p.a_stride, A_ALONG_K, A_LINE, i * THREADS + gl_LocalInvocationIndex,
                         uvec2(tile.m, k), uvec2(p.m, tile.k_end));
  }
  [[unroll]] for (uint i = 0; i < B_VECTORS / THREADS; ++i) {
    fetched_b[i] = fetch(p.b, p.b_stride, B_ALONG_K, B_LINE, i * THREADS + gl_LocalInvocationIndex,
                         uvec2(tile.n, k), uvec2(p.n, tile.k_end));
  }
}

void stage_step() {
  [[unroll]] for (uint i = 0; i < A_VECTORS / THREADS; ++i) {
    uint index = i * THREADS + gl_LocalInvocationIndex;
    staged_a[index + index / A_LINE] = fetched_a[i];
  }
  [[unroll]] for (uint i = 0; i < B_VECTORS / THREADS; ++i) {
    uint index = i * THREADS + gl_LocalInvocationIndex;
    staged_b[index + index / B_LINE] = fetched_b[i];
  }
}

MatrixA load_a(uint m, uint k) {
  MatrixA a;
  if (A_ALONG_K) {
    coopMatLoad(a, staged_a, m * (A_LINE + 1) + k / 8, A_LINE + 1,
                gl_CooperativeMatrixLayoutRowMajor);
  } else {
    coopMatLoad(a, staged_a, k * (A_LINE + 1) + m / 8, A_LINE + 1,
                gl_CooperativeMatrixLayoutColumnMajor);
  }
  return a;
}

MatrixB load_b(uint n, uint k) {
  MatrixB b;
  if (B_ALONG_K) {
    coopMatLoad(b, staged_b, n * (B_LINE + 1) + k / 8, B_LINE + 1,
                gl_CooperativeMatrixLayoutColumnMajor);
  } else {
    coopMatLoad(b, staged_b, k * (B_LINE + 1) + n / 8, B_LINE + 1,
                gl_CooperativeMatrixLayoutRowMajor);
  }
  return b;
}

// Which lane holds which element is the driver's secret, so results leave through shared memory.
void store_sums(Tile tile, uint m, uint n, Sums sums) {
  uint first = gl_SubgroupID * SHAPE_QUADS;
  coopMatStore(sums, finished, first, SHAPE_N / 4, gl_CooperativeMatrixLayoutRowMajor);
  barrier();
  for (uint quad = gl_SubgroupInvocationID; quad < SHAPE_QUADS; quad += gl_SubgroupSize) {
    store_result(tile, tile.m + m + quad * 4 / SHAPE_N, tile.n + n + quad * 4 % SHAPE_N,
                 finished[first + quad]);
  }
  barrier();
}

void main() {
  Tile tile = own_tile();
  if (tile.surplus) return;
  uint own_m = gl_SubgroupID / 2 * (TILE_M / 2);
  uint own_n = gl_SubgroupID % 2 * (TILE_N / 2);
  Sums sums[SPAN * SPAN];
  [[unroll]] for (uint i = 0; i < SPAN * SPAN; ++i)
    sums[i] = Sums(0);

  fetch_step(tile, tile.k_begin);
  for (uint step_k = tile.k_begin; step_k < tile.k_end; step_k += TILE_K) {
    stage_step();
    barrier();
    fetch_step(tile, step_k + TILE_K);
    [[unroll]] for (uint k = 0; k < TILE_K; k += SHAPE_K) {
      MatrixB b[SPAN];
      [[unroll]] for (uint j = 0; j < SPAN; ++j)
        b[j] = load_b(own_n + j * SHAPE_N, k);
      [[unroll]] for (uint i = 0; i < SPAN; ++i) {
        MatrixA a = load_a(own_m + i * SHAPE_M, k);
        [[unroll]] for (uint j = 0; j < SPAN; ++j)
          sums[SPAN * i + j] = coopMatMulAdd(a, b[j], sums[SPAN * i + j]);
      }
    }
    barrier();
  }
  [[unroll]] for (uint i = 0; i < SPAN * SPAN; ++i) {
    store_sums(tile, own_m + i / SPAN * SHAPE_M, own_n + i % SPAN * SHAPE_N, sums[i]);
  }
}
