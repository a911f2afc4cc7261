// A tile of a matrix product on KHR cooperative matrices of `Element`, summed as `Sum`.
//
// Full subgroups form a GRID_M x GRID_N grid over the tile, and WAYS of them share each square's
// steps along k. Operands pass through `fetched`, and then through shared memory as lines of
// vectors. The next step's are fetched while this step's are multiplied. The sum runs backwards
// along k. That keeps the last step's trimming out of the loop, where NVIDIA has no registers to
// spare, and gives the same bits for any TILE_K.
//
// The includer has tile_constants.h, and defines ELEMENT_BYTES, A_ALONG_K, B_ALONG_K, OWN_SUMS and
// these functions. Fetching must not look at what it has read, or the products would wait for it.

// Of a whole step, or of none if it is not `wanted`.
void fetch(bool of_b, uint k, bool wanted);
// Of the step that may pass the end of k. If it does, `trim` leaves zeros for what must not count.
void fetch_last(bool of_b, uint k);
void trim(bool of_b, uint k);
// Calls `stage_vector` for each of a thread's vectors.
void stage(bool of_b, uint k);
// The epilogue. It takes the bits of four sums, from `own_column()` on. If it is `quick`, it also
// gets what `fetch_for_row` gave, which was asked before any of those rows' stores.
uvec4 fetch_for_row(uint row);
void finish(bool quick, uint row, uvec4 bits, uvec4 early);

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
const uint STAGED = B_START + (B_ALONG_K ? TILE_N : TILE_K) * B_LINE;
// Sums leave through the same memory, a row of matrices from each subgroup at a time.
const uint SUM_LINE = TILE_N / 4 + 2;
const uint SUM_ROWS = GRID_M * SHAPE_M;
const uint PUBLISHED = WAYS * SUM_ROWS * SUM_LINE;

shared uvec4 staged[STAGED > PUBLISHED ? STAGED : PUBLISHED];

uvec4 fetched[A_FETCHES + B_FETCHES];
Sums sums[SPAN_M * SPAN_N];
// With OWN_SUMS, each row's and each column's sum along k: products with a matrix of ones.
Sums row_sums[SPAN_M];
Sums column_sums[SPAN_N];

void stage_vector(bool of_b, uvec2 place, uvec4 vector) {
  uint to = (of_b ? B_START + place.x * B_LINE : place.x * A_LINE) + place.y * SPREAD;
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

void multiply_slice(uint k) {
  uvec2 own = corner_of_square(gl_SubgroupID / WAYS);
  MatrixB b[SPAN_N];
  [[unroll]] for (uint j = 0; j < SPAN_N; ++j) {
    LOAD(b[j], B_START, B_LINE, B_ALONG_K, own.y + j * SHAPE_N, k,
         gl_CooperativeMatrixLayoutColumnMajor, gl_CooperativeMatrixLayoutRowMajor);
    if (OWN_SUMS) column_sums[j] = coopMatMulAdd(MatrixA(1), b[j], column_sums[j]);
  }
  [[unroll]] for (uint i = 0; i < SPAN_M; ++i) {
    MatrixA a;
    LOAD(a, 0, A_LINE, A_ALONG_K, own.x + i * SHAPE_M, k, gl_CooperativeMatrixLayoutRowMajor,
         gl_CooperativeMatrixLayoutColumnMajor);
    if (OWN_SUMS) row_sums[i] = coopMatMulAdd(a, MatrixB(1), row_sums[i]);
    [[unroll]] for (uint j = 0; j < SPAN_N; ++j)
      sums[SPAN_N * i + j] = coopMatMulAdd(a, b[j], sums[SPAN_N * i + j]);
  }
}

void multiply_staged() {
  const uint SLICES = TILE_K / SHAPE_K / WAYS;
  [[unroll]] for (uint i = 0; i < SLICES; ++i)
    multiply_slice(((SLICES - 1 - i) * WAYS + gl_SubgroupID % WAYS) * SHAPE_K);
}

void clear_sums() {
  [[unroll]] for (uint i = 0; i < SPAN_M * SPAN_N; ++i)
    sums[i] = Sums(0);
  [[unroll]] for (uint i = 0; i < SPAN_M; ++i)
    row_sums[i] = Sums(0);
  [[unroll]] for (uint j = 0; j < SPAN_N; ++j)
    column_sums[j] = Sums(0);
}

// Which lane holds which element is the driver's secret, so sums leave through shared memory.
void publish(Sums matrix, uint j) {
  uint square = gl_SubgroupID / WAYS;
  uint row = gl_SubgroupID % WAYS * SUM_ROWS + square / GRID_N * SHAPE_M;
  coopMatStore(matrix, staged, row * SUM_LINE + (corner_of_square(square).y + j * SHAPE_N) / 4,
               SUM_LINE, gl_CooperativeMatrixLayoutRowMajor);
}

// Only integers are summed in several ways.
uvec4 published(uint row, uint quad) {
  uvec4 bits = uvec4(0);
  [[unroll]] for (uint way = 0; way < WAYS; ++way)
    bits += staged[(way * SUM_ROWS + row) * SUM_LINE + quad];
  return bits;
}

// A thread finishes the same four columns of every row.
uint own_column() {
  return gl_LocalInvocationIndex % (TILE_N / 4) * 4;
}

uint last_step(uint depth) {
  return (max(depth, 1) - 1) / TILE_K * TILE_K;
}

// Comes before `multiply`, and before any other loads that it need not wait for.
void fetch_first(uint depth) {
  [[unroll]] for (uint operand = 0; operand < 2; ++operand) {
    if (WHOLE_TILES) {
      fetch(operand == 1, depth - TILE_K, true);
    } else {
      fetch_last(operand == 1, last_step(depth));
    }
  }
}

void take_step(uint k, uint next, bool wanted) {
  barrier();
  stage(false, k);
  stage(true, k);
  barrier();
  fetch(false, next, wanted);
  fetch(true, next, wanted);
  multiply_staged();
}

// Adds to the sums, which must have been cleared.
void multiply(uint depth) {
  uint last = last_step(depth);
  [[dont_flatten]] if (!WHOLE_TILES && last + TILE_K > depth) {
    trim(false, last);
    trim(true, last);
  }
  for (uint end = last + TILE_K; end > 0; end -= TILE_K)
    take_step(end - TILE_K, max(end, 2 * TILE_K) - 2 * TILE_K, WHOLE_TILES || end > TILE_K);
}

// Of a line of the `i`th published sums.
uint row_of_line(uint i, uint line) {
  return (line / SHAPE_M * SPAN_M + i) * SHAPE_M + line % SHAPE_M;
}

void finish_line(bool quick, uint i, uint line, uvec4 early) {
  finish(quick, row_of_line(i, line), published(line, own_column() / 4), early);
}

// NVIDIA's compiler does not unroll the outer loop. If its counter chose the sums, they would live
// in memory, and the product would take ten times as long. So they move up instead. Unless the
// epilogue is `quick`, the unrolled inner loop would be too long to fetch.
void finish_tile(bool quick) {
  const uint LINES = THREADS / (TILE_N / 4);
  const uint TURNS = (SUM_ROWS + LINES - 1) / LINES;
  uint own = gl_LocalInvocationIndex / (TILE_N / 4);
  [[dont_unroll]] for (uint i = 0; i < SPAN_M; ++i) {
    uvec4 early[TURNS];
    [[unroll]] for (uint turn = 0; turn < TURNS; ++turn)
      early[turn] = fetch_for_row(row_of_line(i, turn * LINES + own));
    barrier();
    [[unroll]] for (uint j = 0; j < SPAN_N; ++j)
      publish(sums[j], j);
    [[unroll]] for (uint j = SPAN_N; j < SPAN_M * SPAN_N; ++j)
      sums[j - SPAN_N] = sums[j];
    barrier();
    [[dont_flatten]] if (quick) {
      [[unroll]] for (uint turn = 0; turn < TURNS; ++turn) {
        uint line = turn * LINES + own;
        if (LINES <= SUM_ROWS || line < SUM_ROWS) finish_line(true, i, line, early[turn]);
      }
    } else {
      [[dont_unroll]] for (uint line = own; line < SUM_ROWS; line += LINES)
        finish_line(false, i, line, uvec4(0));
    }
  }
}
