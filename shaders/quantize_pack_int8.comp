// Rows of floats to int8 tiles, with each row's scale and offset and its sum in each tile.
//
// Grid: a workgroup for each GROUP_ROWS rows of the padded matrix. LANES neighbouring threads read
// consecutive vectors of one row, and the next LANES threads the next row, which is the order of
// the bytes in a tile. Rows of up to HELD vectors a thread stay in registers between finding the
// range and writing the codes; longer ones are read again, backwards.
#version 460
#include "common/base.glsl"
#include "common/floats.glsl"
#include "common/int8_codes.glsl"
#include "common/int8_tiles.glsl"
#include "common/rows.glsl"

const uint GIVEN = 0;
const uint FROM_RANGE = 1;
const uint SYMMETRIC = 2;

layout(constant_id = 3) const uint SCALES = GIVEN;
layout(constant_id = 4) const uint TILE_COLUMNS = 32;
layout(constant_id = 5) const uint GROUP_ROWS = 8;
layout(constant_id = 6) const uint LANES = 4;
layout(constant_id = 7) const uint HELD = 4;
// Subgroups are full, and LANES vectors are one row of a tile. Else int8_tile_sums.comp follows.
layout(constant_id = 8) const bool SUMS = false;
layout(constant_id = 9) const bool WHOLE_VECTORS = true;  // rows are aligned and end with a vector

struct Parameters {
  Rows x;
  Tiles tiles;
  Address sums;
  uint64_t sums_stride;  // in bytes, between column tiles
  Address scale;
  Address offset;
  Address given_scale;
  Address given_offset;  // or 0
  uint given_scale_stride;
  uint given_offset_stride;
  uint rows;
  uint columns;
};
PUSH_CONSTANTS(Parameters p);

const uint ROW_THREADS = THREADS / GROUP_ROWS;
const uint BATCH_VECTORS = ROW_THREADS * HELD;

shared int signed_max[GROUP_ROWS];
shared uint unsigned_max[GROUP_ROWS];
shared uint unsigned_min[GROUP_ROWS];

uvec4 held[HELD];

void load_batch(Address row, uint first, uint vectors) {
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint vector = first + i * ROW_THREADS;
    if (vector < vectors) held[i] = load_vector(row, vector, p.columns, WHOLE_VECTORS);
  }
}

Range range_of_row(Range range, uint local_row, uint lane) {
  [[unroll]] for (uint step = 1; SUMS && step < LANES; step *= 2) {
    range.signed_max = max(range.signed_max, subgroupShuffleXor(range.signed_max, step));
    range.unsigned_max = max(range.unsigned_max, subgroupShuffleXor(range.unsigned_max, step));
    range.unsigned_min = min(range.unsigned_min, subgroupShuffleXor(range.unsigned_min, step));
  }
  if (!SUMS || lane == 0) {
    atomicMax(signed_max[local_row], range.signed_max);
    atomicMax(unsigned_max[local_row], range.unsigned_max);
    atomicMin(unsigned_min[local_row], range.unsigned_min);
  }
  barrier();
  return Range(signed_max[local_row], unsigned_max[local_row], unsigned_min[local_row]);
}

// A vector may straddle tiles.
void store_quads(Address row, uint column, uvec2 words) {
  [[unroll]] for (uint q = 0; q < VECTOR_QUADS; ++q, column += 4) {
    uint tile = column / TILE_COLUMNS;
    if (tile >= p.tiles.column_tiles) return;
    Word(at(row, tile, tile_bytes(p.tiles)) + column % TILE_COLUMNS).value = words[q];
  }
}

// `codes` and `sums` are the row's, in the first column tile.
void store_batch(Address codes, Address sums, uint first, uint vectors, Quantizer quantizer,
                 bool plain) {
  const uint TILE_STEP = ROW_THREADS / LANES;
  uint tile = first / LANES;
  Address to = at(codes, tile, tile_bytes(p.tiles)) + first % LANES * VECTOR_ITEMS;
  sums += tile * p.sums_stride;
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint vector = first + i * ROW_THREADS;
    int sum = 0;
    uvec2 words = uvec2(0);
    uint items = WHOLE_VECTORS ? VECTOR_ITEMS : p.columns - vector * VECTOR_ITEMS;
    if (vector < vectors) words = codes_of(held[i], items, quantizer, plain, sum);
    if (!SUMS) {
      store_quads(codes, vector * VECTOR_ITEMS, words);
      continue;
    }
    [[unroll]] for (uint step = 1; step < LANES; step *= 2)
      sum += subgroupShuffleXor(sum, step);
    if (tile + i * TILE_STEP < p.tiles.column_tiles) {
      store_unit(to, VECTOR_ITEMS, uvec4(words, 0, 0));
      if (first % LANES == 0) Word(sums).value = uint(sum);
    }
    to += TILE_STEP * tile_bytes(p.tiles);
    sums += TILE_STEP * p.sums_stride;
  }
}

void main() {
  uint thread =
      SUMS ? gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID : gl_LocalInvocationIndex;
  uint lane = thread % LANES;
  uint local_row = thread / LANES % GROUP_ROWS;
  uint own_vector = thread / (LANES * GROUP_ROWS) * LANES + lane;
  uint row = group_index() * GROUP_ROWS + local_row;

  Address x = row_address(p.x, row);
  uint vectors = row < p.rows ? ceil_div(p.columns, VECTOR_ITEMS) : 0;
  uint batches =
      ceil_div(ceil_div(p.tiles.column_tiles * TILE_COLUMNS, VECTOR_ITEMS), BATCH_VECTORS);

  vec2 scale_offset = vec2(0);
  vec2 ends = vec2(0);
  if (SCALES != GIVEN) {
    if (thread < GROUP_ROWS) {
      signed_max[thread] = NO_RANGE.signed_max;
      unsigned_max[thread] = NO_RANGE.unsigned_max;
      unsigned_min[thread] = NO_RANGE.unsigned_min;
    }
    barrier();
    Range range = NO_RANGE;
    for (uint batch = 0; batch < batches; ++batch) {
      uint first = batch * BATCH_VECTORS + own_vector;
      load_batch(x, first, vectors);
      [[unroll]] for (uint i = 0; i < HELD; ++i) {
        if (first + i * ROW_THREADS < vectors) widen(range, held[i]);
      }
    }
    ends = ends_of(range_of_row(range, local_row, lane));
    if (vectors > 0) scale_offset = scale_for(ends, SCALES == SYMMETRIC);
  } else {
    uint given_row = min(row, p.rows - 1);
    scale_offset.x = Float(at(p.given_scale, given_row, p.given_scale_stride)).value;
    scale_offset.y =
        load_optional(at(p.given_offset, given_row, p.given_offset_stride), p.given_scale, 0);
  }
  if (row >= p.tiles.padded_rows) return;
  if (row < p.rows && own_vector == 0) {
    Float(at(p.scale, row, 4)).value = scale_offset.x;
    Float(at(p.offset, row, 4)).value = scale_offset.y;
  }

  Quantizer quantizer = quantizer_for(scale_offset.x, scale_offset.y);
  if (quantizer.blank) vectors = 0;
  Address codes = tile_row_address(p.tiles, row);
  Address sums = at(p.sums, row, 4);
  bool plain = SCALES != GIVEN && is_plain(quantizer, ends);
  for (uint left = batches; left > 0; --left) {
    uint first = (left - 1) * BATCH_VECTORS + own_vector;
    if (SCALES == GIVEN || left != batches) load_batch(x, first, vectors);
    // Two copies, or the compiler would compute both forms of every code and select one.
    if (plain) {
      store_batch(codes, sums, first, vectors, quantizer, true);
    } else {
      store_batch(codes, sums, first, vectors, quantizer, false);
    }
  }
}
