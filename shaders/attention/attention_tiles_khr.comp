// Attention and its gradients on KHR cooperative matrices. See tiles.glsl.
//
// Each full subgroup keeps one matrix's height of own rows in registers, and the other side's pass
// through shared memory, while with PREFETCH the next step is fetched. It holds the scores of one
// BLOCK of a step at once. Which lane holds which element is the driver's secret, but all matrices
// of one type are laid out alike. So what belongs to a row or a column is loaded as a matrix that
// repeats it, and the softmax works element by element. SHAPE_N equals SHAPE_K.
//
// A head too wide for that is taken a PART at a time, own rows too, and a step is then one block.
#include "matrices.glsl"
#include "tiles.glsl"
#include "../common/scaling.glsl"

#define LOAD_FOR_ROWS(matrix, values, first) coopMatLoad(matrix, values, first, 0, BY_COLUMNS)
#define LOAD_FOR_COLUMNS(matrix, values, first) coopMatLoad(matrix, values, first, 0, BY_ROWS)
#define FOR_ELEMENTS(e) [[unroll]] for (int e = 0; e < places[0].length(); ++e)

const bool IN_PARTS = PART < DIM;
const uint VECTORS = PART / 8;
const uint LINE = VECTORS + 1;  // the padding spreads a column over the banks
const uint FETCHES = (STEP * VECTORS + THREADS - 1) / THREADS;
const uint DEPTH = PART / SHAPE_K;
const uint ACROSS = BLOCK / SHAPE_N;
const uint WIDTH = SLICE / SHAPE_N;
const uint PART_WIDTH = IN_PARTS ? PART / SHAPE_N : WIDTH;
// Results leave through the same memory, 32 columns at a time.
const uint SUM_LINE = 32 / 4 + 1;
const uint STAGED = (2 * STEP > TILE ? 2 * STEP : TILE) * LINE;

shared uvec4 staged[STAGED > TILE* SUM_LINE ? STAGED : TILE * SUM_LINE];
shared float counting[SHAPE_M > SHAPE_N ? SHAPE_M : SHAPE_N];

uint first_row;  // the subgroup's, within the tile
uvec4 fetched[2 * FETCHES];
vec3 fetched_statistics;
MatrixA own[2 * DEPTH];
Sums results[2 * WIDTH];
Sums scores[ACROSS];
Sums slopes[ACROSS];  // dO V', and then dS
Sums references;
Sums row_deltas;
Sums weight_sums;
Sums places[2];  // each element's row, and its column

// Lavapipe takes a subgroup's control barrier for the workgroup's, and needs none.
void subgroup_barrier() {
  if (SOFTWARE) {
    subgroupMemoryBarrierShared();
    return;
  }
  controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared,
                 gl_SemanticsAcquireRelease);
}

// Loading them wherever they are needed spares registers elsewhere.
void find_places() {
  LOAD_FOR_ROWS(places[0], counting, 0);
  LOAD_FOR_COLUMNS(places[1], counting, 0);
}

// Of an element of the `j`th matrix of scores: its row in the tile, and its column in the block.
uint tile_row(int e) {
  return first_row + uint(places[0][e]);
}

uint column_of(uint j, int e) {
  return j * SHAPE_N + uint(places[1][e]);
}

#ifdef CONVERTS_MATRICES
MatrixA as_operand(Sums weights) {
  // NVIDIA's conversion to bfloat16 truncates, so half a unit in the last place is added first.
  if (TYPE == BFLOAT16 && !SCALED) {
    FOR_ELEMENTS(e) {
      float power = uintBitsToFloat(floatBitsToUint(weights[e]) & 0xFF800000u);
      weights[e] =
          uintBitsToFloat(floatBitsToUint(fma(power, 1.0 / 256, weights[e])) & 0xFFFF0000u);
    }
  }
  return MatrixA(weights);
}
#else
// A line holds a row of a matrix as floats, and then as elements.
const uint PASSING_LINE = SHAPE_N / 4 + SHAPE_N / 8 | 1;
shared uvec4 passing[TILE * PASSING_LINE];

MatrixA as_operand(Sums weights) {
  uint start = gl_SubgroupID * SHAPE_M * PASSING_LINE;
  coopMatStore(weights, passing, start, PASSING_LINE, BY_ROWS);
  subgroup_barrier();
  // The plan gives a subgroup at least a lane for each vector.
  if (gl_SubgroupInvocationID < SHAPE_M * SHAPE_N / 8) {
    uint line = start + gl_SubgroupInvocationID % SHAPE_M * PASSING_LINE;
    uint vector = gl_SubgroupInvocationID / SHAPE_M;
    uvec4 bits = uvec4(0);
    vec4 low = uintBitsToFloat(passing[line + 2 * vector]);
    vec4 high = uintBitsToFloat(passing[line + 2 * vector + 1]);
    set_quad(bits, 0, low);
    set_quad(bits, 1, high);
    if (SCALED) bits = uvec4(as_halves(low), as_halves(high));
    passing[line + SHAPE_N / 4 + vector] = bits;
  }
  subgroup_barrier();
  MatrixA operand;
  coopMatLoad(operand, passing, start + SHAPE_N / 4, PASSING_LINE, BY_ROWS);
  return operand;
}
#endif

#include "scaled_tiles.glsl"

// The line and the vector that a thread moves in its `i`th turn. Surplus turns repeat the last.
uvec2 moved(uint i, uint lines) {
  if (THREADS % VECTORS == 0 && lines * VECTORS % THREADS == 0) {
    return uvec2(gl_LocalInvocationIndex / VECTORS + i * (THREADS / VECTORS),
                 gl_LocalInvocationIndex % VECTORS);
  }
  uint index = min(i * THREADS + gl_LocalInvocationIndex, lines * VECTORS - 1);
  return uvec2(index / VECTORS, index % VECTORS);
}

void load_own(uint operand, uint column) {
  Lines lines = own_lines(p.problem.own[operand]);
  FOR(i, (TILE * VECTORS + THREADS - 1) / THREADS) {
    uvec2 place = moved(i, TILE);
    staged[place.x * LINE + place.y] =
        load_items(TYPE, lines, own_first + place.x, column + 8 * place.y, 8, dim_of(operand));
  }
  barrier();
  FOR(k, DEPTH) {
    coopMatLoad(own[operand * DEPTH + k], staged, first_row * LINE + k * SHAPE_K / 8, LINE,
                BY_ROWS);
  }
  barrier();
}

void fetch(uint operand, uint other_first, uint column) {
  FOR(i, FETCHES) {
    uvec2 place = moved(i, STEP);
    fetched[operand * FETCHES + i] = load_items(TYPE, other[operand], other_first + place.x,
                                                column + 8 * place.y, 8, dim_of(operand));
  }
  fetch_unit(operand, other_first);
  if (OWNS_KEYS && operand == 0) fetched_statistics = fetch_statistics(other_first);
}

void stage(uint operand) {
  FOR(i, FETCHES) {
    uvec2 place = moved(i, STEP);
    staged[(operand * STEP + place.x) * LINE + place.y] = fetched[operand * FETCHES + i];
  }
  stage_unit(operand);
  if (OWNS_KEYS && operand == 0) share_statistics(fetched_statistics);
}

void bring_part(uint operand, uint other_first, uint column, bool with_own) {
  if (!IN_PARTS) return;
  fetch(operand, other_first, column);
  barrier();
  if (with_own) load_own(operand, column);
  stage(operand);
  barrier();
}

// The products of own rows and those of the block that starts at `block` in the step.
#define MULTIPLY_ROWS(products, operand)                                                  \
  FOR(j, ACROSS) products[j] = Sums(0);                                                   \
  for (uint column = 0; column < (IN_PARTS ? dim_of(operand) : 1); column += PART) {      \
    bring_part(operand, other_first, column, true);                                       \
    FOR(k, IN_PARTS ? DEPTH : (dim_of(operand) + SHAPE_K - 1) / SHAPE_K) FOR(j, ACROSS) { \
      MatrixB b;                                                                          \
      uint line = operand * STEP + block + j * SHAPE_N;                                   \
      coopMatLoad(b, staged, line * LINE + k * SHAPE_K / 8, LINE, BY_COLUMNS);            \
      products[j] = coopMatMulAdd(own[operand * DEPTH + k], b, products[j]);              \
    }                                                                                     \
  }                                                                                       \
  {                                                                                       \
    UNSCALE(products, operand);                                                           \
  }

// Adds the weights times the block's rows of an operand to its result.
#define ACCUMULATE(weights, operand)                                     \
  {                                                                      \
    SCALE(weights, operand);                                             \
  }                                                                      \
  FOR(part, WIDTH / PART_WIDTH) {                                        \
    bring_part(operand, other_first, first_column + part * PART, false); \
    FOR(k, ACROSS) {                                                     \
      MatrixA a = as_operand(weights[k]);                                \
      FOR(j, PART_WIDTH) {                                               \
        MatrixB b;                                                       \
        uint line = operand * STEP + block + k * SHAPE_K;                \
        uint column = (IN_PARTS ? 0 : first_column) + j * SHAPE_N;       \
        uint i = operand * WIDTH + part * PART_WIDTH + j;                \
        coopMatLoad(b, staged, line * LINE + column / 8, LINE, BY_ROWS); \
        results[i] = coopMatMulAdd(a, b, results[i]);                    \
      }                                                                  \
    }                                                                    \
  }

void raise_references() {
  Sums tops = scores[0];
  float excess = 0;
  FOR_ELEMENTS(e) {
    FOR(j, ACROSS - 1) tops[e] = max(tops[e], scores[j + 1][e]);
    excess = max(excess, tops[e] - references[e]);
  }
  [[dont_flatten]] if (subgroupBallot(excess > SLACK) != uvec4(0)) {
    find_places();
    FOR_ELEMENTS(e) atomicMax(maxima[tile_row(e)], ordered(tops[e]));
    subgroup_barrier();
    FOR_ELEMENTS(e) {
      float top = maximum_of(tile_row(e));
      float factor = weight_of(references[e], top);
      references[e] = top;
      weight_sums[e] *= factor;
      FOR(j, WIDTH) results[WIDTH + j][e] *= factor;
      if (factor == 0) forget_range(1, tile_row(e));
    }
    subgroup_barrier();
  }
}

void weigh_forward(uint block) {
  raise_references();
  if (DROPOUT) find_places();
  FOR(j, ACROSS) FOR_ELEMENTS(e) {
    float weight = weight_of(scores[j][e], references[e]);
    weight_sums[e] += weight;
    scores[j][e] = !DROPOUT || is_kept(tile_row(e), block + column_of(j, e)) ? weight : 0;
  }
}

void weigh_backward(uint other_first, uint block) {
  if (DROPOUT || MASK_GRADIENT) find_places();
  FOR(j, ACROSS) {
    Sums column_log_sums, column_deltas, column_normalizers;
    if (OWNS_KEYS) {
      LOAD_FOR_COLUMNS(column_log_sums, log_sums, block + j * SHAPE_N);
      LOAD_FOR_COLUMNS(column_deltas, deltas, block + j * SHAPE_N);
      if (MASKED) LOAD_FOR_COLUMNS(column_normalizers, normalizers, block + j * SHAPE_N);
    }
    FOR_ELEMENTS(e) {
      float weight = weight_of(scores[j][e], OWNS_KEYS ? column_log_sums[e] : references[e]);
      if (SUMS_WEIGHTS) weight_sums[e] += weight;
      if (MASKED && OWNS_KEYS) weight *= column_normalizers[e];
      bool kept = !DROPOUT || is_kept(tile_row(e), block + column_of(j, e));
      float delta = OWNS_KEYS ? column_deltas[e] : row_deltas[e];
      slopes[j][e] = score_gradient(weight, slopes[j][e], delta, kept);
      scores[j][e] = kept ? weight : 0;
      if (MASK_GRADIENT) {
        store_mask_gradient(own_first + tile_row(e), other_first + block + column_of(j, e),
                            slopes[j][e]);
      }
    }
  }
}

void take_block(uint other_first, uint block) {
  uvec2 own_rows = own_first + first_row + uvec2(0, SHAPE_M - 1);
  uvec2 other_rows = other_first + block + uvec2(0, BLOCK - 1);
  if (!IN_PARTS && sees_none(own_rows, other_rows)) return;
  MULTIPLY_ROWS(scores, 0);
  if (BACKWARD) {
    MULTIPLY_ROWS(slopes, 1);
  }
  FOR(j, ACROSS) FOR_ELEMENTS(e) scores[j][e] = score_of(scores[j][e]);
  [[dont_flatten]] if (!is_clear(own_rows, other_rows)) {
    find_places();
    FOR(j, ACROSS) FOR_ELEMENTS(e) {
      scores[j][e] = as_seen(scores[j][e], own_first + tile_row(e), other_rows.x + column_of(j, e));
    }
  }
  if (BACKWARD) {
    weigh_backward(other_first, block);
    ACCUMULATE(slopes, 0);
  } else {
    weigh_forward(block);
  }
  if (has_result(1)) {
    ACCUMULATE(scores, 1);
  }
}

void take_head() {
  [[dont_unroll]] for (uint other_first = seen.x; other_first < seen.y; other_first += STEP) {
    barrier();
    FOR(operand, IN_PARTS ? 0 : 2) {
      if (!PREFETCH) fetch(operand, other_first, 0);
      stage(operand);
    }
    if (DROPOUT) draw_kept_bits(other_first);
    barrier();
    FOR(operand, PREFETCH ? 2 : 0) fetch(operand, other_first + STEP, 0);
    [[dont_unroll]] for (uint block = 0; block < STEP; block += BLOCK)
      take_block(other_first, block);
  }
}

void publish(Sums matrix, uint j) {
  coopMatStore(matrix, staged, first_row * SUM_LINE + j * SHAPE_N / 4, SUM_LINE, BY_ROWS);
}

vec4 published(uint row, uint quad) {
  return uintBitsToFloat(staged[row * SUM_LINE + quad]);
}

void finish_rows() {
  barrier();
  if (SUMS_WEIGHTS) publish(weight_sums, 0);
  barrier();
  uint row = gl_LocalInvocationIndex;
  if (row < TILE) {
    float sum = SUMS_WEIGHTS ? 0.0 : 1.0;
    FOR(quad, SUMS_WEIGHTS ? SHAPE_N / 4 : 0) sum += sum_of(published(row, quad));
    finish_row(row, sum);
  }
}

void store_result(uint operand) {
  const uint AT_ONCE = 32 / SHAPE_N;
  Lines lines = own_lines(p.problem.results[operand]);
  FOR(part, SLICE / 32) {
    barrier();
    FOR(j, AT_ONCE) publish(results[operand * WIDTH + part * AT_ONCE + j], j);
    barrier();
    uint vector = gl_LocalInvocationIndex % 4;
    for (uint row = gl_LocalInvocationIndex / 4; row < TILE; row += THREADS / 4) {
      uvec4 bits = uvec4(0);
      FOR(quad, 2) {
        vec4 sums = published(row, 2 * vector + quad) * result_factor(operand, row);
        set_quad(bits, quad, unscaled_result(sums, operand, row));
      }
      store_items(lines, row, first_column + 32 * part + 8 * vector, 8, dim_of(operand), bits);
    }
  }
}

void main() {
  if (!find_tile()) return;
  first_row = gl_SubgroupID * SHAPE_M;
  if (gl_LocalInvocationIndex < counting.length())
    counting[gl_LocalInvocationIndex] = gl_LocalInvocationIndex;
  visit_head(0);
  FOR(operand, PREFETCH ? 2 : 0) fetch(operand, seen.x, 0);
  start_rows();
  start_scaling();
  FOR(operand, IN_PARTS ? 0 : BACKWARD ? 2 : 1) load_own(operand, 0);
  if (IN_PARTS) barrier();
  FOR(j, 2 * WIDTH) results[j] = Sums(0);
  weight_sums = Sums(0);
  references = Sums(-FLOAT_MAX);
  if (PASS == QUERY_GRADIENT) {
    LOAD_FOR_ROWS(references, log_sums, first_row);
    LOAD_FOR_ROWS(row_deltas, deltas, first_row);
  }
  [[dont_unroll]] for (uint member = 1;; ++member) {
    take_head();
    if (member == heads_to_visit()) break;
    visit_head(member);
    FOR(operand, PREFETCH ? 2 : 0) fetch(operand, seen.x, 0);
  }
  if (!OWNS_KEYS) finish_rows();
  if (has_result(0)) store_result(0);
  if (has_result(1)) store_result(1);
}
