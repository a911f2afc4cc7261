// The inner loop of the matrix product alone, whose speed is the product's ceiling.
//
// Each workgroup stages one step of `a` and `b`, and multiplies it `k` times. With PROBES_LOADS it
// loads its matrices from shared memory each time, as the product does. Without, it keeps those of
// the first slice in registers. Workgroup 0 stores the sums.
#include "parameters.h"

PUSH_CONSTANTS(Parameters);

#define Sum float
const uint ELEMENT_BYTES = 2;
const bool OWN_SUMS = false;
#include "matrix_tile.glsl"

void fetch(bool of_b, uint k, bool wanted) {}
void fetch_last(bool of_b, uint k) {}
void trim(bool of_b, uint k) {}

void stage(bool of_b, uint k) {
  const uint LINE = TILE_K / ITEMS;
  for (uint i = gl_LocalInvocationIndex; i < (of_b ? B_VECTORS : A_VECTORS); i += THREADS)
    stage_vector(of_b, uvec2(i / LINE, i % LINE), Vector(at(of_b ? p.b : p.a, i, 16)).value);
}

uvec4 fetch_for_row(uint row) {
  return uvec4(0);
}

void finish(bool quick, uint row, uvec4 bits, uvec4 early) {
  if (group_index() == 0) Vector(at(p.result, row * TILE_N + own_column(), 4)).value = bits;
}

void main() {
  stage(false, 0);
  stage(true, 0);
  clear_sums();
  barrier();
  MatrixA a[SPAN_M];
  MatrixB b[SPAN_N];
  uvec2 own = corner_of_square(gl_SubgroupID);
  [[unroll]] for (uint i = 0; i < SPAN_M; ++i)
    coopMatLoad(a[i], staged, (own.x + i * SHAPE_M) * A_LINE, A_LINE,
                gl_CooperativeMatrixLayoutRowMajor);
  [[unroll]] for (uint j = 0; j < SPAN_N; ++j)
    coopMatLoad(b[j], staged, B_START + (own.y + j * SHAPE_N) * B_LINE, B_LINE,
                gl_CooperativeMatrixLayoutColumnMajor);
  [[dont_unroll]] for (uint step = 0; step < p.k; ++step) {
    if (PROBES_LOADS) {
      barrier();  // or a compiler could keep what it has loaded
      multiply_staged();
    } else {
      [[unroll]] for (uint slice = 0; slice < TILE_K / SHAPE_K; ++slice) {
        [[unroll]] for (uint i = 0; i < SPAN_M * SPAN_N; ++i)
          sums[i] = coopMatMulAdd(a[i / SPAN_N], b[i % SPAN_N], sums[i]);
      }
    }
  }
  finish_tile(true);
}
