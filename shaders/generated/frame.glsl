// What a kernel that torch.compile writes begins with: where its threads are, how they move their
// lanes, and how they merge their states. It has defined FORM, WORDS, Index and UnsignedIndex.
#include "parameters.h"
#include "../common/fault.glsl"
#include "../common/values.glsl"
#include "../reduce/ops.h"
// After values.glsl
#include "../common/functions.glsl"
#include "../reduce/states.glsl"
// After functions.glsl
#include "arithmetic.glsl"

PUSH_CONSTANTS(Parameters);

const bool HAS_ROWS = FORM >= LONG_ROWS;
const uint ITEM_LANES = HAS_ROWS ? 1 : LANES;
const uint PLACE_LANES = HAS_ROWS ? LANES : 1;
const uint TOGETHER = THREADS / SHARERS;     // items' worth of threads in a workgroup
const uint APART = HAS_ROWS ? 1 : TOGETHER;  // the threads that share an item

uint64_t word(uint i) {
  const uint LAST = PUSHED_WORDS - 1;
  if (WORDS <= PUSHED_WORDS || i < LAST) return p.words[min(i, LAST)];
  return uint64_t(Long(at(p.words[LAST], i - LAST, 8)).value);
}

uint thread;
uint sharer;
// The first lane's. A thread that is past the end has valid ones, so that no load needs a branch.
Index x;
Index r;
bool exists;

void find_item(Index items, uint turn) {
  thread = THREAD_INDEX(SHUFFLED > 1);
  sharer = thread / APART % SHARERS;
  UnsignedIndex group = p.groups.first + group_index();
  if (FORM == POINTWISE) group = group * TURNS + turn;
  UnsignedIndex item =
      (group * TOGETHER + thread / (HAS_ROWS ? SHARERS : 1) % TOGETHER) * ITEM_LANES;
  if (LANES == 1 && p.tail != 0) item += UnsignedIndex(items) - p.tail;
  exists = item + ITEM_LANES <= UnsignedIndex(items);
  x = exists ? Index(item) : 0;
}

#if FORM == 3  // HELD_ROWS
#define FOR_ROUNDS(places) FOR(done, 1)
#else
#define FOR_ROUNDS(places)                                                   \
  [[dont_unroll]] for (UnsignedIndex done = 0; done < UnsignedIndex(places); \
                       done += TURNS * SHARERS * PLACE_LANES)
#endif

void find_place(Index items, Index places, UnsignedIndex done, uint turn) {
  find_item(items, 0);
  UnsignedIndex place = done + (turn * SHARERS + sharer) * PLACE_LANES;
  exists = exists && place < UnsignedIndex(places);
  r = place < UnsignedIndex(places) ? Index(place) : 0;
}

const UnsignedIndex UNGUARDED = ~UnsignedIndex(0);

UnsignedIndex as_length(uint64_t elements) {
  return UnsignedIndex(min(elements, uint64_t(UNGUARDED / 2)));
}

// An index that is out of range reads the first element, which the kernel then discards.
Address element(uint type, Address base, Index index, UnsignedIndex length) {
  bool is_valid = length == UNGUARDED || UnsignedIndex(index) < length;
  return base + uint64_t(int64_t(is_valid ? index : 0) * BYTES_OF(type));
}

// The zero that only the driver knows keeps glslc from making a constant of 8 or 16 bits, which a
// device need not take.
void store_element(uint type, Address base, Index index, uvec2 bits) {
  store_item(type, element(type, base, index, UNGUARDED), bits | LANES / 16);
}

struct Lanes {
  uvec4 vectors[2];
};
const Lanes NO_LANES = Lanes(uvec4[](uvec4(0), uvec4(0)));

uint in_a_vector(uint type) {
  return min(LANES, 16 / BYTES_OF(type));
}

uvec2 get_lane(uint type, Lanes lanes, uint lane) {
  uint each = in_a_vector(type);
  return item_of(type, lane < each ? lanes.vectors[0] : lanes.vectors[1], lane % each);
}

void set_lane(uint type, inout Lanes lanes, uint lane, uvec2 bits) {
  uint each = in_a_vector(type);
  if (lane < each) set_item(type, lanes.vectors[0], lane % each, bits);
  if (lane >= each) set_item(type, lanes.vectors[1], lane % each, bits);
}

Lanes load_lanes(uint type, Address base, Index first, UnsignedIndex length) {
  Lanes lanes = NO_LANES;
  if (ALIGNED) {
    Address address = element(type, base, first, length);
    lanes.vectors[0] = load_unit(address, in_a_vector(type) * BYTES_OF(type));
    if (LANES > in_a_vector(type)) lanes.vectors[1] = Vector(address + 16).value;
    return lanes;
  }
  FOR(lane, LANES) {
    set_lane(type, lanes, lane, load_item(type, element(type, base, first + Index(lane), length)));
  }
  return lanes;
}

void store_lanes(uint type, Address base, Index first, Lanes lanes) {
  Address address = element(type, base, first, UNGUARDED);
  if (ALIGNED) {
    store_unit(address, in_a_vector(type) * BYTES_OF(type), lanes.vectors[0]);
    if (LANES > in_a_vector(type)) Vector(address + 16).value = lanes.vectors[1];
    return;
  }
  FOR(lane, LANES) store_item(type, address + lane * BYTES_OF(type), get_lane(type, lanes, lane));
}

// From float32 to a 16-bit type. See set_moderate_quad, which here has to keep the sign of zero.
Lanes rounded_lanes(uint type, Lanes wide) {
  Lanes lanes = NO_LANES;
  bool is_moderate = type == BFLOAT16 && TRUSTED_ROUNDING;
  float squares = 0;
  FOR(lane, LANES) {
    float value = as_real(FLOAT32, get_lane(FLOAT32, wide, lane));
    precise float rounded = fma(value, 65536, -fma(value, 65536, -value));
    squares = fma(value, value, squares);
    set_lane(type, lanes, lane, uvec2(floatBitsToUint(rounded) >> 16, 0));
  }
  [[dont_flatten]] if (!is_moderate || !is_finite(squares)) {
    lanes = NO_LANES;
    FOR(lane, LANES) {
      set_lane(type, lanes, lane, bits_of(type, as_real(FLOAT32, get_lane(FLOAT32, wide, lane))));
    }
  }
  return lanes;
}

// The words that the element `first + lane` has a share in. Four lanes have the same ones.
uvec4 lanes_words(int64_t seed, Index first, uint lane) {
  return words_for(seed, LANES < 4 ? first + Index(lane) : first + Index(lane & ~3u));
}

uint lanes_share(Index first, uint lane) {
  return (LANES < 4 ? uint(first) + lane : lane) & 3u;
}

shared uvec4 staged[THREADS];

// Every sharer gets what they all have. The last few partial states are read one by one, which
// spares barriers.
uvec4 merged(Reduction kind, uvec4 state) {
  uint end = APART * SHARERS;
  uint far = max(max(APART, SHUFFLED), end / 8);
  FOR(level, 7) {
    uint gap = 1u << level;
    if (gap < APART || gap >= min(far, end)) continue;
    if (gap < SHUFFLED) {
      state = combine(kind, state, subgroupShuffleXor(state, gap));
    } else {
      staged[thread] = state;
      barrier();
      state = combine(kind, state, staged[thread ^ gap]);
      barrier();
    }
  }
  if (end <= far) return state;
  staged[thread] = state;
  barrier();
  uint first = thread - sharer * APART;
  state = staged[first];
  FOR(i, 7) {
    if ((i + 1) * far < end) state = combine(kind, state, staged[first + (i + 1) * far]);
  }
  barrier();
  return state;
}
