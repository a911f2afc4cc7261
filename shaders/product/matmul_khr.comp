// The matrix product of a 16-bit `Element`. See matmul.glsl and matrix_tile.glsl.
//
// Operands are staged in the order that they have in global memory. Those that need shifting are
// read when their step comes, since the products would wait for that. A packed `b` is fetched as
// codes, and decoded as it is staged.
#include "matmul.glsl"

#define Sum float
const uint ELEMENT_BYTES = 2;
const bool OWN_SUMS = false;
#include "matrix_tile.glsl"

const uint RUN_VECTORS = (RUN + ITEMS - 1) / ITEMS;
const uint RUNS = B_FETCHES / RUN_VECTORS;

Tile tile;
vec4 bias;
Run runs[RUNS];

// The line of a thread's `r`th run of a packed `b`, and its first vector there.
uvec2 place_of_run(uint r) {
  const uint LINES = B_ALONG_K ? TILE_N : TILE_K;
  // Where rows are interleaved, a thread keeps to one, and so loads its terms once.
  if (BAND > 1 && LINES <= THREADS) {
    return uvec2(gl_LocalInvocationIndex % LINES,
                 (gl_LocalInvocationIndex / LINES * RUNS + r) * RUN_VECTORS);
  }
  uint vector = (r * THREADS + gl_LocalInvocationIndex) * RUN_VECTORS;
  return uvec2(vector / (B_LINE - 1), vector % (B_LINE - 1));
}

void fetch_runs(uint k) {
  [[unroll]] for (uint r = 0; r < RUNS; ++r)
    runs[r] = fetch_weights(tile, k, place_of_run(r) * uvec2(1, ITEMS));
}

void stage_runs() {
  [[unroll]] for (uint i = 0; i < B_FETCHES; ++i) {
    uvec4 vector = uvec4(0);
    [[unroll]] for (uint quad = 0; quad < 2; ++quad)
      set_moderate_quad(vector, quad, decode(runs[i / RUN_VECTORS], i % RUN_VECTORS * 2 + quad));
    stage_vector(true, place_of_run(i / RUN_VECTORS) + uvec2(0, i % RUN_VECTORS), vector);
  }
}

// Runs `statement` for each of a thread's vectors of an operand, which is `fetched[i]`. It lies
// `down` lines below the first, which is at `own`.
#define FOR_OWN_VECTORS(of_b, statement)                                               \
  [[unroll]] for (uint f = 0; f < (of_b ? B_FETCHES : A_FETCHES); ++f) {               \
    uint i = of_b ? A_FETCHES + f : f;                                                 \
    uint vectors = of_b ? B_VECTORS : A_VECTORS;                                       \
    uint line = (of_b ? B_LINE : A_LINE) - 1;                                          \
    uvec2 own = uvec2(gl_LocalInvocationIndex / line, gl_LocalInvocationIndex % line); \
    uint down = f * THREADS / line;                                                    \
    uvec2 place = uvec2(own.x + down, own.y * ITEMS);                                  \
    if (vectors >= THREADS || gl_LocalInvocationIndex < vectors) statement;            \
  }

// A branch would keep these loads from mingling with the products. So a vector
// beyond the tile's sides is read from within them, and its sums are not stored, and a step that
// is not `wanted` reads the tile's first vector.
void fetch(bool of_b, uint k, bool wanted) {
  if (PACKED && of_b) {
    fetch_runs(k);
    return;
  }
  Reader reader = reader_of(tile, of_b);
  if (WHOLE_TILES) {
    FOR_OWN_VECTORS(of_b, fetched[i] = Vector(at(address_of(reader, k, own * uvec2(1, ITEMS)),
                                                 reader.stride, 2 * down))
                                           .value);
    return;
  }
  [[dont_flatten]] if (!reader.aligned)
    return;
  uint item = gl_LocalInvocationIndex % ((of_b ? B_LINE : A_LINE) - 1) * ITEMS;
  if (!reader.along_k) item = min(item, (reader.sides - 1) / ITEMS * ITEMS);
  Address first = wanted ? address_of(reader, k, uvec2(0, item)) : reader.corner;
  uint line_bytes = wanted ? 2 * reader.stride : 0;
  FOR_OWN_VECTORS(
      of_b, fetched[i] = Vector(at(first, reader.along_k ? min(place.x, reader.sides - 1) : place.x,
                                   line_bytes))
                             .value);
}

void fetch_last(bool of_b, uint k) {
  if (PACKED && of_b) {
    fetch_runs(k);
    return;
  }
  Reader reader = reader_of(tile, of_b);
  [[dont_flatten]] if (!reader.aligned)
    return;
  FOR_OWN_VECTORS(
      of_b, if (is_inside(reader, k, tile.depth, place)) {
        Address first = address_of(reader, k, own * uvec2(1, ITEMS));
        fetched[i] = Vector(at(first, reader.stride, 2 * down)).value;
      });
}

void trim(bool of_b, uint k) {
  if (PACKED && of_b) return;
  Reader reader = reader_of(tile, of_b);
  FOR_OWN_VECTORS(of_b, fetched[i] = first_halves(
                            fetched[i], count_inside(reader, k, tile.depth, place, ITEMS)));
}

void stage(bool of_b, uint k) {
  if (PACKED && of_b) {
    stage_runs();
    return;
  }
  Reader reader = reader_of(tile, of_b);
  [[dont_flatten]] if (!reader.aligned) {
    FOR_OWN_VECTORS(of_b, fetched[i] = load_checked(reader, k, tile.depth, place, ITEMS));
  }
  FOR_OWN_VECTORS(of_b, stage_vector(of_b, own + uvec2(down, 0), fetched[i]));
}

void finish(bool quick, uint row, uvec4 bits) {
  if (quick) {
    store_plain(tile.target, row, own_column(), uintBitsToFloat(bits), bias);
  } else {
    store_checked(tile.target, row, own_column(), uintBitsToFloat(bits));
  }
}

void main() {
  if (!find_tile(tile)) return;
  fetch_first(tile.depth);
  multiply(tile.depth);
  bias = scaled_addend(tile.target, 0, own_column());
  finish_tile(PLAIN || is_plain(tile.target));
}
