// The steps of a product whose operands can always be fetched in whole vectors: the next step's go
// into registers while this step's are multiplied. See khr_tile.glsl.
//
// The includer also defines the functions declared below.
#include "khr_tile.glsl"

// The line of an operand's `index`th vector in a step, and its place in that line. It only moves
// the index's bits about, so a place is the sum of a thread's own and a constant one.
uvec2 place_of(bool of_b, uint index);
// May leave anything in `vector` where there is nothing to read. It must not look at what it has
// read, or the products would wait for it.
void fetch(bool of_b, uvec2 own, uvec2 step, uint k, inout uvec4 vector);
// In a step that passes the end of k: the vector with zeros for whatever must not count.
uvec4 trimmed(bool of_b, uvec2 place, uint k, uvec4 vector);
// Takes the bits of four sums of one row.
void finish(uint row, uint column, uvec4 bits);

#define FOR_OWN_VECTORS(statement)                                          \
  [[unroll]] for (uint i = 0; i < A_FETCHES + B_FETCHES; ++i) {             \
    bool of_b = i >= A_FETCHES;                                             \
    uvec2 own = place_of(of_b, gl_LocalInvocationIndex);                    \
    uvec2 step = place_of(of_b, (of_b ? i - A_FETCHES : i) * THREADS);      \
    uint vectors = of_b ? B_VECTORS : A_VECTORS;                            \
    if (vectors >= THREADS || gl_LocalInvocationIndex < vectors) statement; \
  }

// Comes before `multiply`, and before any other loads that it need not wait for.
void fetch_first(uint k_begin) {
  FOR_OWN_VECTORS(fetch(of_b, own, step, k_begin, fetched[i]));
}

void multiply(uint k_begin, uint k_end) {
  clear_sums();
  for (uint k = k_begin; k < k_end; k += TILE_K) {
    barrier();
    [[dont_flatten]] if (!WHOLE_TILES && k + TILE_K > k_end) {
      FOR_OWN_VECTORS(fetched[i] = trimmed(of_b, own + step, k, fetched[i]));
    }
    FOR_OWN_VECTORS(stage_vector(of_b, own + step, fetched[i]));
    barrier();
    uint next = WHOLE_TILES ? min(k + TILE_K, k_end - TILE_K) : k + TILE_K;
    FOR_OWN_VECTORS(fetch(of_b, own, step, next, fetched[i]));
    multiply_staged();
  }
}

void finish_tile() {
  const uint QUADS = TILE_N / 4;
  [[unroll]] for (uint i = 0; i < SPAN_M; ++i) {
    barrier();
    [[unroll]] for (uint j = 0; j < SPAN_N; ++j)
      publish(sums[i * SPAN_N + j], j);
    barrier();
    // With its checks, the unrolled loop would be too long to fetch quickly.
    [[unroll]] for (uint first = 0;
                    first < (WHOLE_TILES ? SUM_ROWS : min(SUM_ROWS, SUM_ROWS * p.m));
                    first += THREADS / QUADS) {
      uint row = first + gl_LocalInvocationIndex / QUADS;
      if (row < SUM_ROWS)
        finish((row / SHAPE_M * SPAN_M + i) * SHAPE_M + row % SHAPE_M, own_column(),
               published(row, own_column() / 4));
    }
  }
}
