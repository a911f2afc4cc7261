// Draws a token of a row after transformers' top-k, top-p and min-p, with the noise that
// multinomial would give it. A workgroup takes a row.
//
// Nothing is sorted. Each filter is a least key, which is found a byte at a time. Sums are
// integers, so their order changes nothing.
#include "parameters.h"
#include "../common/fault.glsl"
#include "../common/philox.glsl"
#include "../common/values.glsl"
// After values.glsl
#include "../sort/order.glsl"
#include "../sort/race.glsl"

PUSH_CONSTANTS(DrawParameters);

// What a search counts.
const uint BLOCKS = 0;
const uint TOKENS = 1;
const uint MASS = 2;
const uint TIES = 3;  // the tokens that have the least key, by their numbers
const uint MOST_QUADS = 512;
const float WHOLE_MASS = 2147483648.0;

shared uint listed[MOST_BLOCKS];
shared uint count_listed;
shared uint quads[MOST_QUADS];
shared uint count_quads;
shared uint bins[256 + 16];  // the last are the sums of sixteen each
shared uint best_key;
shared uint limbs[3];
shared uint best_speed;
shared uint winner;

uint thread;
uint row;
float top;
float mass_scale;
uint least_key = 1;
bool are_few = false;  // the quads that hold a token

uint best_of(uint block) {
  return Word(at(p.scores.bests, row * p.scores.blocks + block, 4)).value;
}

float weight_of(uint key) {
  return exp(real_of_key(key) - top);
}

uint mass_of(uint key) {
  return uint(fma(weight_of(key), mass_scale, 0.5));
}

// Leaves out the tokens whose weights are surely less.
void require_weight(float weight) {
  float score = top + log(weight);
  score -= 1e-5 * abs(score) + 1e-3;
  least_key = max(least_key, order_key(FLOAT32, uvec2(floatBitsToUint(score))).x);
}

uint quad_in_blocks(uint place) {
  return listed[place / BLOCK_QUADS] * BLOCK_QUADS + place % BLOCK_QUADS;
}

uvec4 keys_of(uint quad) {
  return Vector(at(p.scores.keys, row * p.scores.blocks * BLOCK_QUADS + quad, 16)).value;
}

// The blocks that may still hold a token, and their quads that do, if those are few.
void list_candidates() {
  barrier();
  if (thread == 0) count_listed = count_quads = 0;
  barrier();
  for (uint block = thread; block < p.scores.blocks; block += THREADS) {
    if (best_of(block) >= least_key) listed[atomicAdd(count_listed, 1)] = block;
  }
  barrier();
  are_few = count_listed <= MOST_QUADS;
  for (uint place = thread; are_few && place < count_listed * BLOCK_QUADS; place += THREADS) {
    uint quad = quad_in_blocks(place);
    if (all(lessThan(keys_of(quad), uvec4(least_key)))) continue;
    uint found = atomicAdd(count_quads, 1);
    if (found < MOST_QUADS) quads[found] = quad;
  }
  barrier();
  are_few = are_few && count_quads <= MOST_QUADS;
}

// Runs `statement` for each `token` whose `key` is not less than the least.
#define FOR_TOKENS(statement)                                                             \
  for (uint place = thread; place < (are_few ? count_quads : count_listed * BLOCK_QUADS); \
       place += THREADS) {                                                                \
    uint quad = are_few ? quads[place] : quad_in_blocks(place);                           \
    uvec4 keys = keys_of(quad);                                                           \
    [[unroll]] for (uint i = 0; i < 4; ++i) {                                             \
      uint key = keys[i];                                                                 \
      uint token = 4 * quad + i;                                                          \
      if (key >= least_key) {                                                             \
        statement;                                                                        \
      }                                                                                   \
    }                                                                                     \
  }

struct Found {
  uint value;  // the largest, from which on the amounts reach the goal
  uint left;   // of the goal, after the larger ones
  uint tied;   // the amount at that value
};

void add_to_bin(uint value, uint amount, uint known, uint shift) {
  if ((value ^ known) >> shift < 256) atomicAdd(bins[value >> shift & 255u], amount);
}

Found search(uint what, uint goal) {
  uvec2 ends = what == TIES ? uvec2(0, p.scores.tokens) : uvec2(least_key, best_key);
  uint first_shift = findMSB(ends.x ^ ends.y | 1u) & 24;
  Found found = Found(ends.y >> first_shift >> 8 << 8 << first_shift, goal, 0);
  // For the blocks, a value that is a little too low will do.
  [[dont_unroll]] for (int shift = int(first_shift); shift >= (what == BLOCKS ? 16 : 0);
                       shift -= 8) {
    barrier();
    for (uint i = thread; i < 256; i += THREADS) bins[i] = 0;
    barrier();
    if (what == BLOCKS) {
      for (uint block = thread; block < p.scores.blocks; block += THREADS)
        add_to_bin(best_of(block), 1, found.value, shift);
    } else {
      FOR_TOKENS(if (what != TIES || key == least_key) add_to_bin(
          what == TIES ? token : key, what == MASS ? mass_of(key) : 1, found.value, shift));
    }
    barrier();
    if (thread < 16) {
      uint sum = 0;
      [[unroll]] for (uint i = 0; i < 16; ++i)
        sum += bins[16 * thread + i];
      bins[256 + thread] = sum;
    }
    barrier();
    uint digit = 0;
    [[dont_unroll]] for (uint level = 0; level < 2; ++level) {
      uint nibble = 15;
      [[unroll]] for (uint i = 15; i > 0; --i) {
        uint amount = bins[(level == 0 ? 256 : 16 * digit) + i];
        bool passes = nibble == i && amount < found.left;
        found.left -= passes ? amount : 0;
        nibble -= uint(passes);
      }
      digit = 16 * digit + nibble;
    }
    found.tied = bins[digit];
    found.value |= digit << shift;
  }
  return found;
}

// In three digits of 13 bits, which no sum of a row's overflows.
float total_weight() {
  uvec3 sums = uvec3(0);
  FOR_TOKENS(float x = weight_of(key) * 8192;
             sums += uvec3(x, fract(x) * 8192, fract(x * 8192) * 8192));
  sums = subgroupAdd(sums);
  [[unroll]] for (uint i = 0; i < 3; ++i) {
    if (subgroupElect()) atomicAdd(limbs[i], sums[i]);
  }
  barrier();
  return (limbs[0] + (limbs[1] + limbs[2] / 8192.0) / 8192.0) / 8192.0;
}

// What a search is to reach, or 0 if it has nothing to do. Before TIES, `last` is that of MASS.
uint goal_of(uint what, Found last) {
  // Each of the k best blocks has a token that is as good.
  if (what == BLOCKS) return p.top_k <= p.scores.blocks ? p.top_k : 0;
  if (what == TOKENS) return p.top_k < p.scores.tokens ? p.top_k : 0;
  if (p.top_p >= 1) return 0;
  if (what == MASS) return max(uint(p.top_p * WHOLE_MASS), 1);
  uint each = max(mass_of(least_key), 1);
  uint kept = (last.left - 1) / each + 1;
  return last.value == least_key && kept < last.tied / each ? kept : 0;
}

// Of those with the least key, it returns the first that stays. A stable sort drops the others.
// One loop serves all the searches, since fetching code that runs once takes longer than running
// it.
uint apply_filters() {
  Found found = Found(0, 0, 0);
  [[dont_unroll]] for (uint what = BLOCKS; what <= TIES; ++what) {
    uint goal = goal_of(what, found);
    if (what == MASS && goal > 0) {
      float total = total_weight();
      mass_scale = WHOLE_MASS / total;
      require_weight((1 - p.top_p) * total / p.scores.tokens);
    }
    if (what == TOKENS || (what == MASS && goal > 0 && !are_few)) list_candidates();
    found = Found(0, 0, 0);
    if (goal > 0) found = search(what, goal);
    if (what != TIES) least_key = max(least_key, found.value);
  }
  return found.value;
}

void race(uint first_tie) {
  uint own_speed = 0;
  uint own_token = 0;
  uint64_t first = uint64_t(p.first_row + row) * p.scores.tokens;
  uint64_t drawn_quad = ~0ul;
  uvec4 words;
  FOR_TOKENS({
    float weight = weight_of(key);
    if (weight == 0 || (weight < p.min_p && key != best_key) ||
        (key == least_key && token < first_tie))
      continue;
    if ((first + token) / 4 != drawn_quad)
      words = philox(p.seed, p.offset, drawn_quad = (first + token) / 4);
    uint speed = floatBitsToUint(speed_of(weight, words[uint(first + token) % 4]));
    if (speed > own_speed || (speed == own_speed && token < own_token)) own_token = token;
    own_speed = max(own_speed, speed);
  });
  if (own_speed > 0) atomicMax(best_speed, own_speed);
  barrier();
  if (own_speed == best_speed) atomicMin(winner, own_token);
  barrier();
}

void main() {
  thread = gl_LocalInvocationIndex;
  row = group_index();
  if (row >= p.scores.rows) return;
  if (thread == 0) {
    best_key = best_speed = limbs[0] = limbs[1] = limbs[2] = 0;
    winner = ~0u;
  }
  barrier();
  uint best = 0;
  for (uint block = thread; block < p.scores.blocks; block += THREADS)
    best = max(best, best_of(block));
  best = subgroupMax(best);
  if (subgroupElect()) atomicMax(best_key, best);
  barrier();
  top = real_of_key(best_key);
  if (isnan(top) || isinf(top)) {
    raise_fault(p.fault, 0, 0);
    Long(at(p.drawn, row, 8)).value = 0;
    return;
  }

  // Top-p counts the mass of what min-p drops afterwards.
  if (p.top_p >= 1 && p.min_p > 0) require_weight(p.min_p);
  race(apply_filters());
  if (thread != 0) return;
  Long(at(p.drawn, row, 8)).value = int64_t(winner);
  // An 8-bit constant would need another feature.
  if (PENALIZES)
    Byte(at(p.scores.seen, row, p.scores.tokens) + winner).value = uint8_t(min(p.scores.rows, 1));
}
