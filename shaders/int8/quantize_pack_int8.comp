// Rows of floats to int8 tiles, with each row's scale and offset and its sum in each tile.
//
// Grid: a workgroup for each GROUP_ROWS rows of the padded matrix. LANES neighbouring threads read
// consecutive vectors of one row, and the next LANES threads the next row, which is the order of
// the bytes in a tile. Rows of up to HELD vectors a thread stay in registers between finding the
// range and writing the codes; longer ones are read again, backwards. With given scales
// nothing needs a whole row, so each batch of HELD vectors has a workgroup of its own.
#include "packing.h"
#include "../common/floats.glsl"
#include "codes.glsl"
#include "tiles.glsl"
#include "../common/rows.glsl"

PUSH_CONSTANTS(QuantizeParameters);

const uint ROW_THREADS = THREADS / GROUP_ROWS;
const uint BATCH_VECTORS = ROW_THREADS * HELD;

shared int signed_max[GROUP_ROWS];
shared uint unsigned_max[GROUP_ROWS];
shared uint unsigned_min[GROUP_ROWS];

uvec4 held[HELD];
uvec2 words[HELD];
int sums[HELD];

bool has_vector(uint vector) {
  return EXACT || vector < ceil_div(p.columns, VECTOR_ITEMS);
}

// Neighbouring rows have neighbouring quads, so a workgroup's rows share each sector.
uvec4 load_c4_vector(Address row, uint vector) {
  uint last = (p.columns - 1) / 4;
  uvec4 bits = load_unit(row + min(vector * VECTOR_QUADS, last) * p.quad_stride, 4 * ITEM_BYTES);
  if (TYPE != FLOAT32) bits.zw = Pair(row + min(2 * vector + 1, last) * p.quad_stride).value;
  return bits;
}

void load_batch(Address row, uint first) {
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint vector = first + i * ROW_THREADS;
    if (C4) {
      held[i] = load_c4_vector(row, vector);
    } else if (!WHOLE_VECTORS) {
      // Behind a branch, the shifts would wait for each load in turn.
      held[i] = load_vector(row, min(vector, (p.columns - 1) / VECTOR_ITEMS), p.columns, false);
    } else if (has_vector(vector)) {
      held[i] = load_vector(row, vector, p.columns, true);
    }
  }
  [[unroll]] for (uint i = 0; i < HELD; ++i)
    held[i] = padded(held[i], items_in(first + i * ROW_THREADS, p.columns, WHOLE_VECTORS));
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

void encode(uint i, uint vector, Quantizer quantizer, bool plain) {
  uint items = items_in(vector, p.columns, WHOLE_VECTORS);
  if (has_vector(vector)) words[i] = codes_of(held[i], items, quantizer, plain, sums[i]);
}

// Rare rows take much code, which would stop the unrolling that keeps the arrays in registers. So
// they go through one copy of it, and the arrays rotate.
void encode_batch(uint first, Quantizer quantizer, bool plain) {
  if (SCALES == GIVEN ? quantizer.shift == 1 : plain) {
    quantizer.shift = 1;
    [[unroll]] for (uint i = 0; i < HELD; ++i)
      encode(i, first + i * ROW_THREADS, quantizer, SCALES != GIVEN);
    return;
  }
  [[dont_unroll]] for (uint turn = 0; turn < HELD; ++turn) {
    encode(0, first + turn * ROW_THREADS, quantizer, false);
    uvec2 done = words[0];
    int sum = sums[0];
    [[unroll]] for (uint i = 1; i < HELD; ++i) {
      held[i - 1] = held[i];
      words[i - 1] = words[i];
      sums[i - 1] = sums[i];
    }
    words[HELD - 1] = done;
    sums[HELD - 1] = sum;
  }
}

// A vector may straddle tiles.
void store_quads(Address row, uint column, uvec2 quads) {
  [[unroll]] for (uint q = 0; q < VECTOR_QUADS; ++q, column += 4) {
    uint tile = column / TILE_COLUMNS;
    if (tile >= p.tiles.column_tiles) return;
    Word(at(row, tile, TILE_ROWS * TILE_COLUMNS) + column % TILE_COLUMNS).value = quads[q];
  }
}

// A tile's sum has 16 bits, so two share each shuffle.
void sum_across_lanes() {
  [[unroll]] for (uint i = 0; i < HELD; i += 2) {
    uint other = min(i + 1, HELD - 1);
    int both = sums[i] + (sums[other] << 16);
    [[unroll]] for (uint step = 1; step < LANES; step *= 2)
      both += subgroupShuffleXor(both, step);
    sums[i] = both << 16 >> 16;
    sums[other] = both - sums[i] >> 16;
  }
}

// `codes` and `row_sums` are the row's, in the first column tile.
void store_batch(Address codes, Address row_sums, uint first) {
  const uint TILE_STEP = ROW_THREADS / LANES;
  uint tile = first / LANES;
  Address to = at(codes, tile, TILE_ROWS * TILE_COLUMNS) + first % LANES * VECTOR_ITEMS;
  row_sums += tile * p.sums_stride;
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    if (!SUMS) {
      store_quads(codes, (first + i * ROW_THREADS) * VECTOR_ITEMS, words[i]);
    } else if (EXACT || tile + i * TILE_STEP < p.tiles.column_tiles) {
      store_unit(to + i * TILE_STEP * TILE_ROWS * TILE_COLUMNS, VECTOR_ITEMS,
                 uvec4(words[i], 0, 0));
      if (first % LANES == 0) Word(row_sums + i * TILE_STEP * p.sums_stride).value = uint(sums[i]);
    }
  }
}

void main() {
  uint thread = THREAD_INDEX(SUMS);
  uint lane = thread % LANES;
  uint local_row = thread / LANES % GROUP_ROWS;
  uint own_vector = thread / (LANES * GROUP_ROWS) * LANES + lane;
  uint batches =
      EXACT && SCALES != GIVEN
          ? 1
          : ceil_div(ceil_div(p.tiles.column_tiles * TILE_COLUMNS, VECTOR_ITEMS), BATCH_VECTORS);
  // Neighbouring workgroups read neighbouring memory.
  uvec2 place = uvec2(group_index(), 0);
  if (SCALES == GIVEN) {
    batches = max(batches, 1);
    uint row_groups = ceil_div(p.tiles.padded_rows, GROUP_ROWS);
    place = C4 ? uvec2(place.x % row_groups, place.x / row_groups)
               : uvec2(place.x / batches, place.x % batches);
    if (place.y >= batches) return;
  }
  uint row = place.x * GROUP_ROWS + local_row;
  bool real = row < p.rows;
  Address x = row_address(p.x, row);

  vec2 scale_offset = vec2(0);
  vec2 ends = vec2(0);
  if (SCALES != GIVEN) {
    if (thread < GROUP_ROWS) {
      signed_max[thread] = NO_RANGE.signed_max;
      unsigned_max[thread] = NO_RANGE.unsigned_max;
      unsigned_min[thread] = NO_RANGE.unsigned_min;
    }
    Range range = NO_RANGE;
    for (uint batch = 0; real && batch < batches; ++batch) {
      uint first = batch * BATCH_VECTORS + own_vector;
      load_batch(x, first);
      [[unroll]] for (uint i = 0; i < HELD; ++i) {
        if (has_vector(first + i * ROW_THREADS)) widen(range, held[i]);
      }
    }
    barrier();
    ends = ends_of(range_of_row(range, local_row, lane));
    if (real && p.columns > 0) scale_offset = scale_for(ends, SCALES == SYMMETRIC);
  } else {
    uint given_row = min(row, p.rows - 1);
    scale_offset.x = Float(at(p.given_scale, given_row, p.given_scale_stride)).value;
    scale_offset.y =
        load_optional(at(p.given_offset, given_row, p.given_offset_stride), p.given_scale, 0);
  }
  if (real && own_vector == 0 && place.y == 0) {
    Float(at(p.scale, row, 4)).value = scale_offset.x;
    Float(at(p.offset, row, 4)).value = scale_offset.y;
  }

  Quantizer quantizer = quantizer_for(scale_offset.x, scale_offset.y);
  Tiles tiles =
      Tiles(p.tiles.data, TILE_ROWS, TILE_COLUMNS, p.tiles.column_tiles, p.tiles.padded_rows);
  bool plain = SCALES != GIVEN && is_plain(quantizer, ends);
  for (uint left = SCALES == GIVEN ? min(p.columns, 1) : batches; left > 0; --left) {
    uint first = (SCALES == GIVEN ? place.y : left - 1) * BATCH_VECTORS + own_vector;
    [[unroll]] for (uint i = 0; i < HELD; ++i) {
      words[i] = uvec2(0);
      sums[i] = 0;
    }
    if (real && !quantizer.blank) {
      if (SCALES == GIVEN || left != batches) load_batch(x, first);
      encode_batch(first, quantizer, plain);
    }
    if (SUMS) sum_across_lanes();
    if (row < tiles.padded_rows)
      store_batch(tile_row_address(tiles, row), at(p.sums, row, 4), first);
  }
}
