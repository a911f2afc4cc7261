// A tile of a matrix product on KHR cooperative matrices of `Element`, summed as `Sum`.
//
// Full subgroups form a GRID_M x GRID_N grid over the tile, and WAYS of them share each square's
// steps along k. Operands pass through shared memory as lines of vectors, and the next step's are
// fetched into registers meanwhile.
//
// The includer defines TILE_M, TILE_N, TILE_K, ELEMENT_BYTES, A_ALONG_K, B_ALONG_K and OWN_SUMS,
// and the functions declared below.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

layout(constant_id = 10) const uint SHAPE_M = 16;
layout(constant_id = 11) const uint SHAPE_N = 16;
layout(constant_id = 12) const uint SHAPE_K = 16;
layout(constant_id = 13) const uint GRID_M = 2;
layout(constant_id = 14) const uint GRID_N = 2;
layout(constant_id = 15) const uint WAYS = 1;
layout(constant_id = 16) const uint STAGES = 1;

// The line of an operand's `index`th vector in a step, and its place in that line.
uvec2 place_of(bool of_b, uint index);
// Leaves `vector` as it is where there is nothing to read. It must not look at what it has read,
// or the products would wait for it.
void fetch(bool of_b, uint index, uint k, inout uvec4 vector);
// The vector with zeros for whatever lies past the end of k.
uvec4 trimmed(bool of_b, uint index, uint k, uvec4 vector);
// Takes the bits of four sums of one row.
void finish(uint row, uint column, uvec4 bits);

#define MatrixA coopmat<Element, gl_ScopeSubgroup, SHAPE_M, SHAPE_K, gl_MatrixUseA>
#define MatrixB coopmat<Element, gl_ScopeSubgroup, SHAPE_K, SHAPE_N, gl_MatrixUseB>
#define Sums coopmat<Sum, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>

const uint SPAN_M = TILE_M / GRID_M / SHAPE_M;
const uint SPAN_N = TILE_N / GRID_N / SHAPE_N;
const uint ITEMS = 16 / ELEMENT_BYTES;
const uint A_VECTORS = TILE_M * TILE_K / ITEMS;
const uint B_VECTORS = TILE_N * TILE_K / ITEMS;
const uint A_FETCHES = (A_VECTORS + THREADS - 1) / THREADS;
const uint B_FETCHES = (B_VECTORS + THREADS - 1) / THREADS;
// A matrix must start at a vector, so one that is half a vector wide gets a whole one.
const uint SPREAD = SHAPE_K < ITEMS ? 2 : 1;
// One more vector pads each line, to spread the lines over the banks.
const uint A_LINE = (A_ALONG_K ? TILE_K : TILE_M) / ITEMS * SPREAD + 1;
const uint B_LINE = (B_ALONG_K ? TILE_K : TILE_N) / ITEMS * SPREAD + 1;
const uint B_START = (A_ALONG_K ? TILE_M : TILE_K) * A_LINE;
const uint STAGE = B_START + (B_ALONG_K ? TILE_N : TILE_K) * B_LINE;
const uint SHAPE_QUADS = SHAPE_M * SHAPE_N / 4;
const uint ALL_QUADS = GRID_M * GRID_N * WAYS * SHAPE_QUADS;

shared uvec4 staged[STAGES * STAGE > ALL_QUADS ? STAGES * STAGE : ALL_QUADS];

uvec4 fetched[A_FETCHES + B_FETCHES];
Sums sums[SPAN_M * SPAN_N];
// With OWN_SUMS, each row's and each column's sum along k: products with a matrix of ones.
Sums row_sums[SPAN_M];
Sums column_sums[SPAN_N];

#define FOR_OWN_VECTORS(statement)                                               \
  [[unroll]] for (uint i = 0; i < A_FETCHES + B_FETCHES; ++i) {                  \
    bool of_b = i >= A_FETCHES;                                                  \
    uint index = (of_b ? i - A_FETCHES : i) * THREADS + gl_LocalInvocationIndex; \
    uint vectors = of_b ? B_VECTORS : A_VECTORS;                                 \
    if (vectors % THREADS == 0 || index < vectors) statement;                    \
  }

void stage_vector(uint stage, bool of_b, uint index, uvec4 vector) {
  uvec2 place = place_of(of_b, index);
  uint to = stage + (of_b ? B_START + place.x * B_LINE : place.x * A_LINE) + place.y * SPREAD;
  staged[to] = vector;
  if (SPREAD == 2) staged[to + 1] = vector.zwzw;
}

#define LOAD(matrix, start, line, along_k, side, k, layout_along_k, layout_across)                 \
  if (along_k) {                                                                                   \
    coopMatLoad(matrix, staged, start + (side) * line + k * SPREAD / ITEMS, line, layout_along_k); \
  } else {                                                                                         \
    coopMatLoad(matrix, staged, start + k * line + (side) / ITEMS, line, layout_across);           \
  }

uvec2 corner_of_square(uint square) {
  return uvec2(square / GRID_N * (TILE_M / GRID_M), square % GRID_N * (TILE_N / GRID_N));
}

void multiply_stage(uint stage) {
  uvec2 own = corner_of_square(gl_SubgroupID / WAYS);
  [[unroll]] for (uint step = 0; step < TILE_K / SHAPE_K / WAYS; ++step) {
    uint k = (step * WAYS + gl_SubgroupID % WAYS) * SHAPE_K;
    MatrixB b[SPAN_N];
    [[unroll]] for (uint j = 0; j < SPAN_N; ++j) {
      LOAD(b[j], stage + B_START, B_LINE, B_ALONG_K, own.y + j * SHAPE_N, k,
           gl_CooperativeMatrixLayoutColumnMajor, gl_CooperativeMatrixLayoutRowMajor);
      if (OWN_SUMS) column_sums[j] = coopMatMulAdd(MatrixA(1), b[j], column_sums[j]);
    }
    [[unroll]] for (uint i = 0; i < SPAN_M; ++i) {
      MatrixA a;
      LOAD(a, stage, A_LINE, A_ALONG_K, own.x + i * SHAPE_M, k, gl_CooperativeMatrixLayoutRowMajor,
           gl_CooperativeMatrixLayoutColumnMajor);
      if (OWN_SUMS) row_sums[i] = coopMatMulAdd(a, MatrixB(1), row_sums[i]);
      [[unroll]] for (uint j = 0; j < SPAN_N; ++j)
        sums[SPAN_N * i + j] = coopMatMulAdd(a, b[j], sums[SPAN_N * i + j]);
    }
  }
}

void multiply(uint k_begin, uint k_end) {
  [[unroll]] for (uint i = 0; i < SPAN_M * SPAN_N; ++i)
    sums[i] = Sums(0);
  [[unroll]] for (uint i = 0; i < SPAN_M; ++i)
    row_sums[i] = Sums(0);
  [[unroll]] for (uint j = 0; j < SPAN_N; ++j)
    column_sums[j] = Sums(0);
  FOR_OWN_VECTORS(fetch(of_b, index, k_begin, fetched[i]));
  uint stage = 0;
  for (uint k = k_begin; k < k_end; k += TILE_K) {
    if (STAGES == 1) barrier();
    [[dont_flatten]] if (k + TILE_K > k_end) {
      FOR_OWN_VECTORS(fetched[i] = trimmed(of_b, index, k, fetched[i]));
    }
    FOR_OWN_VECTORS(stage_vector(stage, of_b, index, fetched[i]));
    barrier();
    FOR_OWN_VECTORS(fetch(of_b, index, k + TILE_K, fetched[i]));
    multiply_stage(stage);
    if (STAGES == 2) stage = STAGE - stage;
  }
}

// Which lane holds which element is the driver's secret, so sums leave through shared memory.
void publish(Sums matrix) {
  barrier();
  coopMatStore(matrix, staged, gl_SubgroupID * SHAPE_QUADS, SHAPE_N / 4,
               gl_CooperativeMatrixLayoutRowMajor);
  barrier();
}

// Only integers are summed in several ways.
uvec4 published(uint square, uint quad) {
  uvec4 bits = uvec4(0);
  [[unroll]] for (uint way = 0; way < WAYS; ++way)
    bits += staged[(square * WAYS + way) * SHAPE_QUADS + quad];
  return bits;
}

void finish_tile() {
  [[unroll]] for (uint i = 0; i < SPAN_M * SPAN_N; ++i) {
    publish(sums[i]);
    for (uint index = gl_LocalInvocationIndex; index < ALL_QUADS / WAYS; index += THREADS) {
      uint quad = index % SHAPE_QUADS;
      uvec2 corner = corner_of_square(index / SHAPE_QUADS);
      finish(corner.x + i / SPAN_N * SHAPE_M + quad * 4 / SHAPE_N,
             corner.y + i % SPAN_N * SHAPE_N + quad * 4 % SHAPE_N,
             published(index / SHAPE_QUADS, quad));
    }
  }
}
