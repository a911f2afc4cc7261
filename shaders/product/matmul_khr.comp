// The matrix product of a 16-bit `Element`. See matmul.glsl and matrix_tile.glsl.
//
// Operands are staged in the order that they have in global memory. Those that need shifting are
// read when their step comes, since the products would wait for that. A packed `b` is fetched as
// codes, and decoded as it is staged. That is also when a SCALED product's operands become float16.
#include "matmul.glsl"

#define Sum float
const uint ELEMENT_BYTES = 2;
const bool OWN_SUMS = false;
#include "matrix_tile.glsl"

const uint RUN_VECTORS = (RUN + ITEMS - 1) / ITEMS;
const uint RUNS = B_FETCHES / RUN_VECTORS;

// With SCALED, those of the tile's rows, and then of its columns.
shared vec4 factors[SCALED ? (TILE_M + TILE_N) / 4 : 1];

Tile tile;
vec4 bias;
Run runs[RUNS];

void load_factors() {
  for (uint quad = gl_LocalInvocationIndex; quad < factors.length(); quad += THREADS) {
    bool of_b = quad >= TILE_M / 4;
    uint first = of_b ? tile.start.x + 4 * quad - TILE_M : tile.row + 4 * quad;
    uvec4 ranges = uvec4(0);
    uint known = !of_b && has(KNOWN_RANGES) ? RANGE_PARTS(p.k, A_ALONG_K) : 0;
    for (uint part = 0; part < known + count_parts(of_b); ++part) {
      Address line = part < known ? at(p.extras.known_ranges, part * p.m, 4)
                                  : range_address(of_b, tile.batch, part - known, 0);
      [[unroll]] for (uint i = 0; i < 4; ++i)
        ranges[i] = max(ranges[i], Word(at(line, min(first + i, (of_b ? p.n : p.m) - 1), 4)).value);
    }
    factors[quad] = vec4(factor_for(ranges.x, 15), factor_for(ranges.y, 15),
                         factor_for(ranges.z, 15), factor_for(ranges.w, 15));
  }
}

// For the vector at a place of the step.
mat2x4 factors_at(bool of_b, uvec2 place) {
  uint first = of_b ? TILE_M / 4 : 0;
  if (!SCALED) return mat2x4(0);
  if (of_b ? B_ALONG_K : A_ALONG_K) {
    vec4 factor = vec4(factors[first + place.x / 4][place.x % 4]);
    return mat2x4(factor, factor);
  }
  return mat2x4(factors[first + 2 * place.y], factors[first + 2 * place.y + 1]);
}

uvec4 scaled(vec4 low, vec4 high, mat2x4 by) {
  return uvec4(as_halves(low * by[0]), as_halves(high * by[1]));
}

uvec4 as_elements(uvec4 vector, mat2x4 by) {
  return SCALED ? scaled(get_quad(vector, 0), get_quad(vector, 1), by) : vector;
}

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
  [[unroll]] for (uint r = 0; r < RUNS; ++r)
    runs[r] = settled(runs[r], min(p.b_line, 1));
  [[unroll]] for (uint i = 0; i < B_FETCHES; ++i) {
    uvec4 vector = uvec4(0);
    uvec2 place = place_of_run(i / RUN_VECTORS) + uvec2(0, i % RUN_VECTORS);
    vec4 quads[2];
    [[unroll]] for (uint quad = 0; quad < 2; ++quad) {
      quads[quad] = decode(runs[i / RUN_VECTORS], i % RUN_VECTORS * 2 + quad);
      set_moderate_quad(vector, quad, quads[quad]);
    }
    if (SCALED) vector = scaled(quads[0], quads[1], factors_at(true, place));
    stage_vector(true, place, vector);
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

// The loaders that need no care at the tile's edges. False if the operand has none.
bool fetch_by_loader(bool of_b, uint k) {
  if (PACKED && of_b) fetch_runs(k);
  if (WINDOWED && !of_b) {
    FOR_OWN_VECTORS(false, fetched[i] = Vector(located_address(tile, place)).value);
  }
  return of_b ? PACKED : WINDOWED;
}

// A branch would keep these loads from mingling with the products. So a vector
// beyond the tile's sides is read from within them, and its sums are not stored, and a step that
// is not `wanted` reads the tile's first vector.
void fetch(bool of_b, uint k, bool wanted) {
  if (fetch_by_loader(of_b, k)) return;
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
  if (fetch_by_loader(of_b, k)) return;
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
  if (of_b ? PACKED : WINDOWED) return;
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
  // Apart from the stores, past which no load of a factor could be shared.
  if (SCALED) {
    FOR_OWN_VECTORS(of_b,
                    fetched[i] = as_elements(fetched[i], factors_at(of_b, own + uvec2(down, 0))));
  }
  FOR_OWN_VECTORS(of_b, stage_vector(of_b, own + uvec2(down, 0), fetched[i]));
  if (WINDOWED && !of_b) locate_step(tile, k - TILE_K);
}

// One matrix's depth of it, as the first slice of a step.
void stage_adapter(bool of_b, uint k) {
  Reader reader = adapter_of(tile, of_b);
  uint sides = of_b ? TILE_N : TILE_M;
  uint line = (reader.along_k ? SHAPE_K : sides) / ITEMS;
  uint vectors = sides * SHAPE_K / ITEMS;
  [[unroll]] for (uint first = 0; first < vectors; first += THREADS) {
    uint i = first + gl_LocalInvocationIndex;
    uvec2 place = uvec2(i / line, i % line);
    uvec4 vector = load_checked(reader, k, p.extras.rank, place * uvec2(1, ITEMS), ITEMS);
    if (vectors >= THREADS || i < vectors)
      stage_vector(of_b, place, as_elements(vector, factors_at(of_b, place)));
  }
}

void multiply_adapter() {
  [[dont_unroll]] for (uint k = 0; k < rank_of(tile); k += SHAPE_K) {
    barrier();
    stage_adapter(false, k);
    stage_adapter(true, k);
    barrier();
    multiply_slice(0);
  }
}

uvec4 fetch_for_row(uint row) {
  return ROW_ADDENDS ? fetch_addend(tile.target, row, own_column()) : uvec4(0);
}

void finish(bool quick, uint row, uvec4 bits, uvec4 early) {
  vec4 sums = uintBitsToFloat(bits);
  if (SCALED)
    sums = unscaled(sums, factors[row / 4][row % 4], factors[(TILE_M + own_column()) / 4]);
  if (quick) {
    store_plain(tile.target, row, own_column(), sums, ROW_ADDENDS ? scaled_addend(early) : bias);
  } else {
    store_checked(tile.target, row, own_column(), sums);
  }
}

void main() {
  if (!find_tile(tile)) return;
  if (WINDOWED) locate_first_step(tile, last_step(tile.depth));
  fetch_first(tile.depth);
  if (SCALED) load_factors();
  clear_sums();
  if (ADAPTED) multiply_adapter();
  multiply(tile.depth);
  if (!ROW_ADDENDS) bias = scaled_addend(tile.target, 0, own_column());
  finish_tile(PLAIN || is_plain(tile.target));
}
