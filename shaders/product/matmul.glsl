// What the matrix product's kernels share: result[m, n] = alpha a[m, k] b[k, n] + beta addend[m, n]
// for each matrix of a batch, summed in float32.
//
// Each operand is lines of contiguous elements, which run along k or across it. Lines that start at
// a vector are quicker, and may be read to the end of their last one. A packed weight may stand for
// `b`, with its rows as the lines, and an image's windows for `a`. The result and the addend have
// any strides, and nothing outside the result is written. Grid: a workgroup for each tile of the
// result, times the splits of k, times the batch. Each split has a result of its own, as if it were
// a matrix of the batch.
#include "result.glsl"
#include "bands.glsl"
#include "../common/fault.glsl"
#include "../common/scaling.glsl"

// A tile of a few rows has registers to spare, and little work to hide a wait behind.
const bool FETCHES_WORDS = TILE_M <= 32;
#include "../formats/decoder.glsl"

const bool PACKED = FORMAT != FLOATS;

// A workgroup's work. The operands start at its first row, column and k.
struct Tile {
  Address a;
  Address b;
  uint depth;
  uvec2 start;  // its column and k
  uint row;
  uint batch;
  uint first_weight_row;
  Target target;
};

#include "windows.glsl"

// The end of the group before `group`. One more group takes what is left after the last offset.
uint group_start(uint group, uint size) {
  int offset = int(Word(at(p.extras.offsets, clamp(group, 1, p.batches) - 1, 4)).value);
  return group == 0 ? 0 : group > p.batches ? size : uint(clamp(offset, 0, int(size)));
}

void check_offsets(uint size) {
  for (uint group = gl_LocalInvocationIndex; group < p.batches; group += THREADS) {
    int offset = int(Word(at(p.extras.offsets, group, 4)).value);
    if (offset < int(group_start(group, size)) || offset > int(size))
      raise_fault(p.extras.fault, offset, size);
  }
}

// Group g's rows of tiles are numbered from start / TILE_M + g on. That leaves each group enough of
// them, and lets a bisection find the group with no sum over those before it.
uint group_of(uint tile_row) {
  uint low = 0;
  for (uint high = p.batches; low < high;) {
    uint middle = (low + high + 1) / 2;
    bool reached = group_start(middle, p.m) / TILE_M + middle <= tile_row;
    low = reached ? middle : low;
    high = reached ? high : middle - 1;
  }
  return low;
}

uint b_of(uint batch) {
  if (GROUPING != INDEXED) return batch;
  int64_t index = Long(at(p.extras.offsets, batch, 8)).value;
  if (uint64_t(index) < p.extras.choices) return uint(index);
  raise_fault(p.extras.fault, index, p.extras.choices);
  return 0;
}

Address operand_at(bool of_b, uint batch, uint side, uint k) {
  if (WINDOWED && !of_b) side = k = 0;
  bool along_k = of_b ? B_ALONG_K : A_ALONG_K;
  uint64_t index = wide_product(batch, of_b ? p.b_batch : p.a_batch) +
                   wide_product(along_k ? side : k, of_b ? p.b_line : p.a_line) +
                   (along_k ? k : side);
  return (of_b ? p.b : p.a) + index * ITEM_BYTES;
}

// `chosen` is the matrix of `b`, and `corner` a row and a column.
Tile tile_at(uint batch, uint chosen, uvec2 corner, uint k, uint k_end, Target target) {
  return Tile(operand_at(false, batch, corner.x, k), operand_at(true, chosen, corner.y, k),
              k_end - k, uvec2(corner.y, k), corner.x, batch,
              PACKED && GROUPING != UNGROUPED ? chosen * p.extras.rows : 0, target);
}

// False for a surplus workgroup.
bool find_tile(out Tile tile) {
  uint tile_rows = GROUPING == GROUPED_ROWS ? p.m / TILE_M + p.batches + 1 : ceil_div(p.m, TILE_M);
  uint tile_columns = ceil_div(p.n, TILE_N);
  uint layer = ONE_LAYER ? 0 : group_index() / (tile_rows * tile_columns);
  uint index = group_index() - layer * tile_rows * tile_columns;
  uvec2 place = ONE_LAYER ? uvec2(index % tile_rows, index / tile_rows)
                          : banded_tile(index, tile_rows, tile_columns);
  uint batch = layer / count_splits();
  if (ONE_LAYER ? place.y >= tile_columns : batch >= (GROUPING == GROUPED_ROWS ? 1 : p.batches))
    return false;
  if ((GROUPING == GROUPED_ROWS || GROUPING == GROUPED_DEPTH) && group_index() == 0)
    check_offsets(GROUPING == GROUPED_ROWS ? p.m : p.k);

  uint row = place.x * TILE_M;
  uint row_end = p.m;
  uint column = place.y * TILE_N;
  uint k = (layer - batch * count_splits()) * p.split_k;
  uint k_end = min(k + p.split_k, p.k);
  if (GROUPING == GROUPED_ROWS) {
    batch = group_of(place.x);
    uint start = group_start(batch, p.m);
    row = start + (place.x - start / TILE_M - batch) * TILE_M;
    row_end = group_start(batch + 1, p.m);
    if (row >= row_end) return false;
    if (batch == p.batches) k_end = batch = 0;
  } else if (GROUPING == GROUPED_DEPTH) {
    k = group_start(batch, p.k);
    k_end = max(k, group_start(batch + 1, p.k));
  }
  tile =
      tile_at(batch, b_of(batch), uvec2(row, column), k, k_end,
              target_at(layer, row, column, min(row_end - row, TILE_M), min(p.n - column, TILE_N)));
  return true;
}

// What one thread reads of an operand: the same place in each step.
struct Reader {
  Address corner;
  uint stride;
  uint sides;  // the tile's rows of a, or columns of b
  bool along_k;
  bool aligned;
};

Reader reader_of(Tile tile, bool of_b) {
  Address corner = of_b ? tile.b : tile.a;
  uint stride = of_b ? p.b_line : p.a_line;
  return Reader(corner, stride, of_b ? tile.target.columns : tile.target.rows,
                of_b ? B_ALONG_K : A_ALONG_K,
                ALIGNED || ((uint(corner) | stride * ITEM_BYTES) & 15u) == 0);
}

Reader adapter_of(Tile tile, bool of_b) {
  Reader reader = reader_of(tile, of_b);
  uint side = of_b ? tile.start.x : tile.row;
  reader.stride = p.extras.adapter_lines[uint(of_b)];
  reader.corner = p.extras.adapters[uint(of_b)] +
                  wide_product(side, reader.along_k ? reader.stride : 1) * ITEM_BYTES;
  reader.aligned = false;
  return reader;
}

// The first split takes all of the adapter.
uint rank_of(Tile tile) {
  return tile.start.y == 0 ? p.extras.rank : 0;
}

// The groups of an operand that the offsets cut share its ranges.
uint count_matrices(bool of_b) {
  return GROUPING == UNGROUPED || (GROUPING == GROUPED_ROWS && of_b) ? p.batches : 1;
}

uint count_parts(bool of_b) {
  return !of_b && has(KNOWN_RANGES) ? uint(ADAPTED)
                                    : RANGE_PARTS(p.k, of_b ? B_ALONG_K : A_ALONG_K);
}

Address range_address(bool of_b, uint batch, uint part, uint side) {
  bool has_extras = ADAPTED || WINDOWED || GROUPING != UNGROUPED || has(KNOWN_RANGES);
  Address all = has_extras ? p.extras.ranges : Address(p.extras);
  if (of_b) all += 4 * wide_product(count_matrices(false) * count_parts(false), p.m);
  uint line = min(batch, count_matrices(of_b) - 1) * count_parts(of_b) + part;
  return all + 4 * (wide_product(line, of_b ? p.n : p.m) + side);
}

// A place is a line and an element of it, counted from the start of the step at `k`.
Address address_of(Reader reader, uint k, uvec2 place) {
  place += reader.along_k ? uvec2(0, k) : uvec2(k, 0);
  return reader.corner + (wide_product(place.x, reader.stride) + place.y) * ITEM_BYTES;
}

// The run of a packed `b` at a place. Beyond the weight's edge it is another of the same sum, where
// `a` is 0, or one of a sum that is not stored.
Run fetch_weights(Tile tile, uint k, uvec2 place) {
  uvec2 start = tile.start + uvec2(p.b_batch, k);
  place += B_ALONG_K ? start : start.yx;
  return fetch_run(Weight(p.b, p.b_terms, p.b_line, GROUP, BAND),
                   tile.first_weight_row + min(place.x, (B_ALONG_K ? p.b_batch + p.n : p.k) - 1),
                   min(place.y, p.b_line - RUN));
}

// Whether the step at `k` has anything at a place. What a whole vector from there holds beyond the
// tile's sides reaches only sums that are not stored, but what it holds beyond `depth` must go.
bool is_inside(Reader reader, uint k, uint depth, uvec2 place) {
  if (!reader.along_k) place = place.yx;
  return place.x < reader.sides && k + place.y < depth;
}

bool is_beside(Reader reader, uvec2 place) {
  return (reader.along_k ? place.x : place.y) < reader.sides;
}

// How many of the `items` elements from a place on are inside the tile.
uint count_inside(Reader reader, uint k, uint depth, uvec2 place, uint items) {
  ivec2 left = ivec2(reader.sides, depth - k);
  left = (reader.along_k ? left : left.yx) - ivec2(place);
  return left.x > 0 ? uint(clamp(left.y, 0, int(items))) : 0;
}

// The first `count` of eight 16-bit elements, and then zeros.
uvec4 first_halves(uvec4 bits, uint count) {
  return bits & (uvec4(lessThan(uvec4(0, 2, 4, 6), uvec4(count))) * 0xFFFFu |
                 uvec4(lessThan(uvec4(1, 3, 5, 7), uvec4(count))) * 0xFFFF0000u);
}

// A quad or a vector of `items` elements at any place, with zeros for those outside the tile.
uvec4 load_checked(Reader reader, uint k, uint depth, uvec2 place, uint items) {
  uint count = count_inside(reader, k, depth, place, items);
  Address address = address_of(reader, k, place);
  uvec4 bits = uvec4(0);
  if (TYPE == FLOAT32) {
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      if (i < count) bits[i] = Word(address + 4 * i).value;
    }
    return bits;
  }
  return first_halves(load_unaligned(count > 0 ? address : reader.corner, 2 * count), count);
}
