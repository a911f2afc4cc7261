// int8_linear for a few rows, whose time is that of reading the weight. See linear.glsl.
//
// Threads read TILE_N rows of ABREAST tiles in the order that they lie, HELD vectors at a time.
// With STAGED_VECTORS, each workgroup quantizes x for itself while its first reads are under way.
#include "linear.glsl"
#include "dot.glsl"
#include "codes.glsl"

const bool QUANTIZES = STAGED_VECTORS > 0;
const uint ABREAST = THREADS / (2 * TILE_N);
const uint FLOAT_VECTORS = 16 / VECTOR_ITEMS;  // for each vector of codes

shared uvec4 staged[TILE_M * STAGED_VECTORS + 1];
shared Range ranges[TILE_M];
shared int products[TILE_M * TILE_N];
uvec4 held[HELD];

void fetch(Address w, uint first_pack) {
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint pack = first_pack + i * ABREAST;
    held[i] = uvec4(0);
    if (pack < column_packs()) held[i] = Vector(w + pack * PACK_BYTES).value;
  }
}

void add_own_sum(uint row, int sum) {
  sum = subgroupAdd(sum);
  if (subgroupElect()) atomicAdd(own_sums[row], sum);
}

uvec4 load_padded(Address x, uint vector) {
  return padded(load_vector(x, vector, p.k, WHOLE_VECTORS), items_in(vector, p.k, WHOLE_VECTORS));
}

void find_range(uint row, Address x) {
  Range range = NO_RANGE;
  for (uint first = gl_LocalInvocationIndex * FLOAT_VECTORS; first * VECTOR_ITEMS < p.k;
       first += THREADS * FLOAT_VECTORS) {
    [[unroll]] for (uint i = 0; i < FLOAT_VECTORS; ++i) {
      widen(range, load_padded(x, min(first + i, (p.k - 1) / VECTOR_ITEMS)));
    }
  }
  range = Range(subgroupMax(range.signed_max), subgroupMax(range.unsigned_max),
                subgroupMin(range.unsigned_min));
  if (!subgroupElect()) return;
  atomicMax(ranges[row].signed_max, range.signed_max);
  atomicMax(ranges[row].unsigned_max, range.unsigned_max);
  atomicMin(ranges[row].unsigned_min, range.unsigned_min);
}

// The same codes as quantize_pack_int8.comp's.
void stage_codes(uint row, Address x) {
  vec2 ends = ends_of(ranges[row]);
  vec2 scale_offset = scale_for(ends, false);
  if (gl_LocalInvocationIndex == 0) terms[row] = vec4(scale_offset, 0, 0);
  Quantizer quantizer = quantizer_for(scale_offset.x, scale_offset.y);
  bool plain = is_plain(quantizer, ends);
  int sum = 0;
  for (uint index = gl_LocalInvocationIndex; index < 2 * column_packs(); index += THREADS) {
    uvec4 codes = uvec4(0);
    [[unroll]] for (uint i = 0; i < FLOAT_VECTORS; ++i) {
      uint vector = index * FLOAT_VECTORS + i;
      if (vector * VECTOR_ITEMS >= p.k || quantizer.blank) continue;
      uvec4 floats = load_padded(x, vector);
      uint items = items_in(vector, p.k, WHOLE_VECTORS);
      uvec2 words = plain ? codes_of(floats, items, quantizer, true, sum)
                          : codes_of(floats, items, quantizer, false, sum);
      [[unroll]] for (uint q = 0; q < VECTOR_QUADS; ++q)
        codes[i * VECTOR_QUADS + q] = words[q];
    }
    staged[row * STAGED_VECTORS + index] = codes;
  }
  add_own_sum(row, sum);
}

uvec4 x_codes(uvec2 corner, uint row, uint pack, uint side) {
  if (QUANTIZES) return staged[row * STAGED_VECTORS + 2 * pack + side];
  return Vector(codes_of_row(p.x, corner.x) + (pack * PACK_BYTES + row * PACK_COLUMNS + side * 16))
      .value;
}

void prepare_x(uvec2 corner) {
  for (uint row = 0; row < TILE_M; ++row) {
    if (QUANTIZES) {
      find_range(row, row_address(p.floats, min(corner.x + row, p.m - 1)));
      continue;
    }
    int sum = 0;
    for (uint index = gl_LocalInvocationIndex; index < 2 * column_packs(); index += THREADS) {
      sum = add_dot(sum, x_codes(corner, row, index / 2, index % 2), ONES);
    }
    add_own_sum(row, sum);
  }
  if (!QUANTIZES) return;
  barrier();
  for (uint row = 0; row < TILE_M; ++row)
    stage_codes(row, row_address(p.floats, min(corner.x + row, p.m - 1)));
  barrier();
}

void main() {
  uvec2 corner;
  if (!find_tile(corner)) return;
  uint thread = gl_LocalInvocationIndex;
  uint side = thread % 2;
  uint column = thread / 2 % TILE_N;
  uint way = thread / (2 * TILE_N);
  Address w = codes_of_row(p.w, corner.y + column) + side * 16;
  fetch(w, way);
  // Nothing waits for this load until the end.
  uint term_index = min(thread + (QUANTIZES ? TILE_M : 0), TILE_M + TILE_N - 1);
  vec4 term = load_term(corner, term_index);

  for (uint i = thread; i < TILE_M * TILE_N; i += THREADS) products[i] = 0;
  if (QUANTIZES && thread < TILE_M) ranges[thread] = NO_RANGE;
  if (thread < TILE_M + TILE_N) own_sums[thread] = 0;
  barrier();
  prepare_x(corner);

  int w_sum = 0;
  int sums[TILE_M];
  [[unroll]] for (uint row = 0; row < TILE_M; ++row)
    sums[row] = 0;
  for (uint first = way; first < column_packs(); first += HELD * ABREAST) {
    [[unroll]] for (uint i = 0; i < HELD; ++i) {
      uint pack = min(first + i * ABREAST, column_packs() - 1);
      w_sum = add_dot(w_sum, held[i], ONES);
      [[unroll]] for (uint row = 0; row < TILE_M; ++row)
        sums[row] = add_dot(sums[row], x_codes(corner, row, pack, side), held[i]);
    }
    fetch(w, first + HELD * ABREAST);
  }

  if (thread <= term_index - (QUANTIZES ? TILE_M : 0)) terms[term_index] = term;
  atomicAdd(own_sums[TILE_M + column], w_sum);
  [[unroll]] for (uint row = 0; row < TILE_M; ++row)
    atomicAdd(products[row * TILE_N + column], sums[row]);
  barrier();
  for (uint i = thread; i < TILE_M * TILE_N; i += THREADS)
    store_result(corner, i / TILE_N, i % TILE_N, products[i]);
}
