// What attention's tiled kernels share, which serve training and prompts. They read a cache through
// attention_gather.comp. TILE, STEP and SLICE are multiples of 32.
//
// A workgroup owns TILE rows of one head, and takes the other side's rows past them, STEP at a
// time. With weights P = softmax(scale Q K' + mask) and dS = P (dO V' - rowsum(dO O)):
//
//   PASS             own     other   results[0]     results[1]
//   FORWARD          Q       K, V                   O = P V
//   QUERY_GRADIENT   Q, dO   K, V    scale dS K
//   KEY_GRADIENTS    K, V    Q, dO   scale dS' Q    P' dO
//
// Both backward passes work out P anew, so no two workgroups add to one result. Where the results
// do not fit the registers, several workgroups take a SLICE of their columns each. A row past the
// end repeats the last one, and gets no weight.
#include "problem.glsl"
#include "../common/philox.glsl"

const bool BACKWARD = PASS != FORWARD;
const bool OWNS_KEYS = PASS == KEY_GRADIENTS;
// A mask's large values can swallow the logarithm in a log-sum-exp. So the queries' pass sums the
// weights again, and both gradients are divided by that.
const bool SUMS_WEIGHTS = PASS < (MASKED ? KEY_GRADIENTS : QUERY_GRADIENT);
const uint SLICES = DIM / SLICE;
const uint QUERIES = OWNS_KEYS ? STEP : TILE;
const uint KEY_WORDS = (OWNS_KEYS ? TILE : STEP) / 32;

// For each of the QUERIES at hand.
shared uint maxima[TILE];  // see `ordered`
shared float log_sums[QUERIES];
shared float deltas[QUERIES];  // rowsum(dO O)
shared float normalizers[QUERIES];
shared uint kept_bits[DROPOUT ? QUERIES * KEY_WORDS : 1];

struct Lines {
  Address address;
  uint stride;
  uint last;
};

uint sequence;
uint own_head;
uint own_first;
uint first_column;
uint64_t seed, offset;

// These change with the query head.
uint query_head;
Lines other[2];
uvec2 seen;   // the other side's rows that count, from the start of a step
uvec2 clear;  // some of those, where the mask is 0

bool has_result(uint operand) {
  return OWNS_KEYS || operand == (BACKWARD ? 0 : 1);
}

uint dim_of(uint operand) {
  return operand == 0 ? K_DIM : V_DIM;
}

Lines lines_of(Heads heads, uint head, uint rows) {
  return Lines(row_of(heads, sequence, head, 0), uint(heads.row), rows - 1);
}

Lines own_lines(Heads heads) {
  return lines_of(heads, own_head, p.own_rows);
}

Address item_address(Lines lines, uint row, uint offset) {
  return at(lines.address + offset, min(row, lines.last), lines.stride);
}

// `items` of them, which are a quad or a vector. Past the head's size they are zeros.
uvec4 load_items(uint type, Lines lines, uint row, uint item, uint items, uint dim) {
  bool inside = dim == DIM || item < dim;
  uint bytes = type == FLOAT32 ? 4 : 2;
  uvec4 bits = load_unit(item_address(lines, row, inside ? item * bytes : 0), items * bytes);
  return inside ? bits : uvec4(0);
}

uint64_t query_index(uint query) {
  return uint64_t(sequence * p.query_heads + query_head) * (OWNS_KEYS ? p.other_rows : p.own_rows) +
         query;
}

uint heads_to_visit() {
  return OWNS_KEYS ? p.group : 1;
}

float unit_of(bool is_own, uint operand, uint row) {
  bool of_queries = is_own != OWNS_KEYS;
  uint head = is_own ? own_head : OWNS_KEYS ? query_head : own_head / p.group;
  uint plane = sequence * (of_queries ? p.query_heads : p.query_heads / p.group) + head;
  row = min(row, is_own ? p.own_rows - 1 : other[operand].last);
  uint64_t index = uint64_t(plane) * (is_own ? p.own_rows : p.other_rows) + row;
  return Float(p.problem.units[(is_own ? 0 : 2) + operand] + 4 * index).value;
}

// False for a surplus workgroup.
bool find_tile() {
  uint index;
  if (!find_index(index)) return false;
  first_column = index % SLICES * SLICE;
  index /= SLICES;
  // A band's heads share the cache, and its tiles with the most to do start first.
  uint heads = p.query_heads / heads_to_visit();
  uint tiles = ceil_div(p.own_rows, TILE);
  uint band_start = index / (p.band * tiles) * p.band;
  uint abreast = min(p.band, p.sequences * heads - band_start);
  index -= band_start * tiles;
  sequence = (band_start + index % abreast) / heads;
  query_head = own_head = (band_start + index % abreast) % heads;
  own_first = (OWNS_KEYS ? index / abreast : tiles - 1 - index / abreast) * TILE;
  if (DROPOUT) {
    seed = BACKWARD ? uint64_t(Long(p.problem.saved_seed).value) : p.seed;
    offset = BACKWARD ? uint64_t(Long(p.problem.saved_offset).value) : p.offset;
    if (!BACKWARD && group_index() == 0 && gl_LocalInvocationIndex == 0) {
      Long(p.problem.saved_seed).value = int64_t(seed);
      Long(p.problem.saved_offset).value = int64_t(offset);
    }
  }
  return true;
}

void visit_head(uint member) {
  if (OWNS_KEYS) query_head = own_head * p.group + member;
  uint head = OWNS_KEYS ? query_head : own_head / p.group;
  find_band(sequence);
  uvec2 keys = uvec2(keys_of(own_first).x, keys_of(min(own_first + TILE, p.own_rows) - 1).y);
  [[unroll]] for (uint i = 0; i < 2; ++i) {
    other[i] = CACHED ? lines_of(p.problem.cache.gathered[i], head, max(keys.y, 1))
                      : lines_of(p.problem.other[i], head, p.other_rows);
  }
  seen = clear = uvec2(0, p.other_rows);
  if (MASKED) {
    mask.address += query_head * mask.head;
    uint plane = mask.sequence != 0 ? sequence : 0;
    if (mask.head != 0) plane = plane * p.query_heads + query_head;
    uint tile = plane * ceil_div(p.own_rows, TILE) + own_first / TILE;
    uvec4 ranges = Vector(at(p.mask_ranges, tile, 16)).value;
    seen = ranges.xy;
    clear = ranges.zw;
  }
  if (OWNS_KEYS) seen.x = max(seen.x, own_first - min(own_first, p.lookahead));
  if (!OWNS_KEYS) seen = uvec2(max(seen.x, keys.x), min(seen.y, keys.y));
  seen.x -= seen.x % STEP;
}

// How far a key lies behind a query's last one.
int age_of(uint query, uint key) {
  return band.own + int(query) - int(key);
}

bool sees(uint own_row, uint other_row) {
  if (CACHED) return uint(age_of(own_row, other_row)) < uint(band.window);
  return OWNS_KEYS ? own_row <= other_row + p.lookahead : other_row <= own_row + p.lookahead;
}

// Of a rectangle of scores. Ranges hold their first and last row.
bool sees_none(uvec2 own_rows, uvec2 other_rows) {
  if (!CACHED) return !sees(own_rows.x, other_rows.y) && !sees(own_rows.y, other_rows.x);
  return age_of(own_rows.y, other_rows.x) < 0 || age_of(own_rows.x, other_rows.y) >= band.window;
}

// Whether `as_seen` would change none of them.
bool is_clear(uvec2 own_rows, uvec2 other_rows) {
  return other_rows.x >= clear.x && other_rows.y < clear.y && sees(own_rows.x, other_rows.y) &&
         sees(own_rows.y, other_rows.x);
}

float as_seen(float score, uint own_row, uint other_row) {
  score = masked(score, 0, own_row, other_row);
  return (CACHED || other_row < p.other_rows) && sees(own_row, other_row) ? score : -FLOAT_INFINITY;
}

// Integers in the order of the floats. A maximum does not depend on the order of its atomics.
uint ordered(float x) {
  return floatBitsToUint(x) ^ (uint(floatBitsToInt(x) >> 31) | 0x80000000u);
}

float maximum_of(uint row) {
  uint bits = maxima[row];
  return uintBitsToFloat(bits ^ (uint(~int(bits) >> 31) | 0x80000000u));
}

// Which of a step's weights dropout keeps. Each takes 16 bits, numbered by its query and key alone.
void draw_kept_bits(uint other_first) {
  uint words = ceil_div(OWNS_KEYS ? p.own_rows : p.other_rows, 32);
  for (uint i = gl_LocalInvocationIndex; i < QUERIES * KEY_WORDS; i += THREADS) {
    uint64_t word = query_index((OWNS_KEYS ? other_first : own_first) + i / KEY_WORDS) * words +
                    ((OWNS_KEYS ? own_first : other_first) / 32 + i % KEY_WORDS);
    uint bits = 0;
    [[dont_unroll]] for (uint part = 0; part < 4; ++part) {
      uvec4 random = philox(seed, offset, 4 * word + part);
      uvec4 pairs = uvec4(greaterThanEqual(random & 0xFFFFu, uvec4(p.drop_below))) |
                    uvec4(greaterThanEqual(random >> 16, uvec4(p.drop_below))) << 1;
      bits |= (pairs.x | pairs.y << 2 | pairs.z << 4 | pairs.w << 6) << 8 * part;
    }
    kept_bits[i] = bits;
  }
}

// `row` counts within the tile, and `column` within the step.
bool is_kept(uint row, uint column) {
  if (!DROPOUT) return true;
  uint key = OWNS_KEYS ? row : column;
  return (kept_bits[(OWNS_KEYS ? column : row) * KEY_WORDS + key / 32] >> key % 32 & 1u) != 0;
}

// dS, from an element of P and one of dO V'.
float score_gradient(float weight, float slope, float delta, bool kept) {
  return weight * ((DROPOUT ? (kept ? slope * p.kept_scale : 0) : slope) - delta);
}

void store_mask_gradient(uint query, uint key, float gradient) {
  if (query < p.own_rows && key < p.other_rows && first_column == 0)
    Float(p.problem.mask_gradient + (query_index(query) * p.other_rows + key) * 4).value = gradient;
}

// Readies the shared values of the tile's own queries. A barrier must follow.
void start_rows() {
  uint row = gl_LocalInvocationIndex;
  if (OWNS_KEYS || row >= TILE) return;
  if (!BACKWARD) {
    maxima[row] = ordered(-FLOAT_MAX);
    return;
  }
  uint query = min(own_first + row, p.own_rows - 1);
  Address gradients = item_address(own_lines(p.problem.own[1]), query, 0);
  Address attended = item_address(own_lines(p.problem.attended), query, 0);
  log_sums[row] = Float(p.log_sum_exp + query_index(query) * 4).value;
  const uint VECTORS = (V_DIM + VECTOR_ITEMS - 1) / VECTOR_ITEMS;
  float unit = SCALED ? unit_of(true, 1, query) : 1;
  vec4 total = vec4(0);
  [[dont_unroll]] for (uint first = 0; first < VECTORS; first += 4) {
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      uint bytes = 16 * min(first + i, VECTORS - 1);
      uvec4 a = Vector(gradients + bytes).value;
      uvec4 b = Vector(attended + bytes).value;
      [[unroll]] for (uint quad = 0; quad < VECTOR_QUADS; ++quad)
        total += first + i < VECTORS
                     ? get_quad(SCALED ? FLOAT16 : TYPE, a, quad) * unit * get_quad(b, quad)
                     : vec4(0);
    }
  }
  deltas[row] = sum_of(total);
}

// The keys' pass takes its queries' values from the queries' pass, a thread for each.
vec3 fetch_statistics(uint other_first) {
  uint query = min(other_first + gl_LocalInvocationIndex % STEP, p.other_rows - 1);
  return uintBitsToFloat(Vector(p.statistics + query_index(query) * 16).value.xyz);
}

void share_statistics(vec3 statistics) {
  uint column = gl_LocalInvocationIndex;
  if (column >= STEP) return;
  log_sums[column] = statistics.x;
  deltas[column] = statistics.y;
  if (MASKED) normalizers[column] = statistics.z;
}

// Takes the sum of an own query's weights, and saves what later passes need of it.
void finish_row(uint row, float sum) {
  float sunk = sink_weight(query_head, BACKWARD ? log_sums[row] : maximum_of(row));
  if (SINK_TYPE != ABSENT && SUMS_WEIGHTS) sum += sunk;
  normalizers[row] = normalizer(CACHED ? sum + first_sum() : sum);
  if (own_first + row >= p.own_rows || first_column != 0) return;
  uint64_t index = query_index(own_first + row);
  if (BACKWARD) {
    float of_sink = SINK_TYPE != ABSENT ? -sunk * normalizer(sum) * deltas[row] : 0;
    Vector(p.statistics + index * 16).value =
        floatBitsToUint(vec4(log_sums[row], deltas[row], normalizer(sum), of_sink));
  } else {
    store_log_sum_exp(index, query_head, maximum_of(row), sum);
  }
}

float result_factor(uint operand, uint row) {
  return (operand == 0 ? p.scale : p.kept_scale) * (OWNS_KEYS ? 1.0 : normalizers[row]);
}

// `items` of them, as in load_items.
void store_items(Lines lines, uint row, uint item, uint items, uint dim, uvec4 bits) {
  if (own_first + row <= lines.last && item < dim)
    store_unit(item_address(lines, own_first + row, item * ITEM_BYTES), items * ITEM_BYTES, bits);
}
