// Reduces one dimension. `lanes` threads share a result, and a long dimension is split among
// workgroups, whose states a second dispatch merges. Nothing that depends on a length is a
// specialization constant.
//
// ALONG: neighbouring threads are one result's lanes, and read aligned pieces of its row, of which
// the first and the last may reach outside it. Otherwise neighbouring threads have neighbouring
// results, and step down their columns.
#include "parameters.h"
#include "../common/values.glsl"
// After values.glsl
#include "../common/functions.glsl"

PUSH_CONSTANTS(Parameters);

#include "ends.glsl"

const uint BATCH = 4;  // loads in flight
const uint BYTES = BYTES_OF(INPUT);

shared uvec4 exchange[THREADS];
uvec4 states[ITEMS];

void add_pieces(uvec4 loaded[BATCH], uint first_place, uint count, uint split, bool checked) {
  [[unroll]] for (uint b = 0; b < BATCH; ++b) {
    [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
      uint place = first_place + b * p.lanes * ITEMS + i;
      uvec4 next = combine(KIND, states[i], state_of(item_of(INPUT, loaded[b], i), place, split));
      if (!checked || place < count) states[i] = next;
    }
  }
}

void read_row(Address row, uint count, uint lane, uint split) {
  uint skew = uint(row) / BYTES % ITEMS;
  uint pieces = count == 0 ? 0 : ceil_div(skew + count, ITEMS);
  for (uint first = lane; first < pieces; first += BATCH * p.lanes) {
    uvec4 loaded[BATCH];
    [[unroll]] for (uint b = 0; b < BATCH; ++b) {
      uint piece = min(first + b * p.lanes, pieces - 1);
      loaded[b] = load_unit(at(row - skew * BYTES, piece, ITEMS * BYTES), ITEMS * BYTES);
    }
    // Checking each element would cost more than a 16-bit one's share of the bandwidth.
    bool is_inner =
        first * ITEMS >= skew && (first + (BATCH - 1) * p.lanes + 1) * ITEMS <= skew + count;
    [[dont_flatten]] if (is_inner) {
      add_pieces(loaded, first * ITEMS - skew, count, split, false);
    } else {
      add_pieces(loaded, first * ITEMS - skew, count, split, true);
    }
  }
  [[unroll]] for (uint i = 1; i < ITEMS; ++i)
    states[0] = combine(KIND, states[0], states[i]);
}

void read_columns(Address top, uint count, uint lane, uint split) {
  for (uint first = lane; first < count; first += BATCH * p.lanes) {
    uvec4 loaded[BATCH];
    [[unroll]] for (uint b = 0; b < BATCH; ++b) {
      Address address = top + min(first + b * p.lanes, count - 1) * p.step;
      loaded[b] =
          p.run == 1 ? uvec4(load_item(INPUT, address), 0, 0) : load_unit(address, ITEMS * BYTES);
    }
    [[unroll]] for (uint b = 0; b < BATCH; ++b) {
      uint place = first + b * p.lanes;
      [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
        uvec4 next = combine(KIND, states[i], state_of(item_of(INPUT, loaded[b], i), place, split));
        if (place < count) states[i] = next;
      }
    }
  }
}

Address state_address(uint split, uint result) {
  return p.states + (uint64_t(split) * p.results + result) * STATE_BYTES;
}

void main() {
  if (group_index() >= p.groups.count) return;
  uint thread = gl_LocalInvocationIndex;
  uint columns = THREADS / p.lanes;
  uint lane = ALONG ? thread & p.lanes - 1 : thread >> findLSB(columns);
  uint column = ALONG ? thread >> findLSB(p.lanes) : thread & columns - 1;
  uint group = p.groups.first + group_index();
  uint split = group / p.split_groups;
  uint result = ((group - split * p.split_groups) * columns + column) * p.run;
  bool exists = result < p.results && split < (p.merging != 0 ? 1 : p.splits);

  [[unroll]] for (uint i = 0; i < ITEMS; ++i)
    states[i] = empty_state(KIND);
  if (exists && p.merging != 0) {
    for (uint part = lane; part < p.splits; part += p.lanes) {
      states[0] = combine(KIND, states[0], Vector(state_address(part, result)).value);
    }
  } else if (exists) {
    uint outer = result / p.inner;
    uint64_t start = uint64_t(split) * p.span;
    Address first = p.values + outer * p.outer_stride +
                    (result - outer * p.inner) * p.inner_stride + start * p.step;
    uint count = uint(min(p.depth - start, uint64_t(p.span)));
    if (ALONG) {
      read_row(first, count, lane, split);
    } else {
      read_columns(first, count, lane, split);
    }
  }

  [[unroll]] for (uint i = 0; i < (ALONG ? 1 : ITEMS); ++i) {
    if (i >= p.run) continue;
    uvec4 state = states[i];
    for (uint gap = p.lanes / 2; gap > 0; gap /= 2) {
      if (lane >= gap && lane < 2 * gap) exchange[thread] = state;
      barrier();
      if (lane < gap) state = combine(KIND, state, exchange[thread + gap * (ALONG ? 1 : columns)]);
    }
    if (!ALONG) barrier();
    if (!exists || lane != 0) continue;
    if (p.splits > 1 && p.merging == 0) {
      Vector(state_address(split, result + i)).value = state;
    } else {
      store_result(result + i, state);
    }
  }
}
