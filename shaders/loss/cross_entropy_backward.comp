// dLoss/dLogits times the upstream gradient, from the logits and the state that the loss left.
// With RESCALE the logits already hold the single-pass gradient, and are only multiplied.
//
// Grid: rows * parts independent workgroups (see row.glsl).
#include "parameters.h"
PUSH_CONSTANTS(BackwardParameters);
#include "row.glsl"

const uint CACHE_LINE = 128;

void main() {
  uint row = group_index() / p.row.parts;
  uint part = group_index() - row * p.row.parts;
  if (row >= p.row.rows) return;
  Address logits = row_address(p.row.logits, row);
  Address own_row = p.gradient + uint64_t(row) * p.row.classes * ITEM_BYTES;
  Walk walk = walk_of(logits, p.gradient != 0 ? own_row : logits, CACHE_LINE);

  State state = State(at(p.row.state, row, STATE_BYTES));
  int target = state.target;
  float upstream =
      load_optional(at(p.upstream, row, p.upstream_stride), p.row.state, state.stored_scale);
  Factors f =
      Factors(state.top, state.softmax * upstream, state.hit * upstream, state.spread * upstream);
  if (RESCALE) {
    if (target < 0 || upstream == state.stored_scale) return;
    f.softmax = upstream / state.stored_scale;
  } else if (target < 0) {
    fill_part(walk, part, invalid_result(target));
    return;
  }

  bool has_target = !RESCALE && handles(walk, part, target);
  float target_logit = has_target ? load_float(TYPE, logits, loadable(target)) : 0;
  uint end = part_begin(walk, part + 1);
  for (uint first = part_begin(walk, part); first < end; first += BATCH_VECTORS) {
    load_batch(walk, first, end, ALIGNED);
    store_batch_gradient(walk, first, end, f, RESCALE);
  }
  for (uint e = THREAD; part == 0 && e < walk.edges; e += THREADS) {
    uint c = edge_class(walk, e);
    float x = load_float(TYPE, logits, c);
    if (RESCALE) {
      store_float(walk.to, c, x * f.softmax);
    } else {
      store_one_gradient(walk, c, x, f, false);
    }
  }
  if (has_target) store_one_gradient(walk, target, target_logit, f, true);
}
