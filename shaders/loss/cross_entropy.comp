// Each row's loss and state and, with GRADIENT, dLoss/dLogits written over the logits.
//
// Grid: rows * parts workgroups (see row.glsl). The last batch of a part is still in registers when
// the softmax is known, so a part of one batch is read once and written once. Longer parts are read
// again backwards, while they are most likely to be cached.
// Needs the targets that cross_entropy_targets.comp left in the state.
#include "parameters.h"
PUSH_CONSTANTS(LossParameters);
#include "result.glsl"

layout(buffer_reference, buffer_reference_align = 4) volatile buffer Mailbox {
  uint word;
};
const uint NO_PART = MAX_PARTS;
shared uint missing_part;

// Leaves the part's last batch in `held`.
Summary summarize_part(Walk walk, uint part) {
  Summary s = NOTHING;
  uint end = part_begin(walk, part + 1);
  for (uint first = part_begin(walk, part); first < end; first += BATCH_VECTORS) {
    load_batch(walk, first, end, true);
    [[unroll]] for (uint i = 0; i < HELD; ++i) {
      uint vector = first + THREAD + i * THREADS;
      if (vector < end) add_vector(s, held[i], vector_class(walk, vector));
    }
  }
  for (uint e = THREAD; part == 0 && e < walk.edges; e += THREADS) {
    uint c = edge_class(walk, e);
    add_class(s, load_float(TYPE, walk.from, c), c);
  }
  return across_workgroup(s);
}

// Posts one part's summary and collects the others. Returns a part that did not arrive in time.
//
// Vulkan does not promise that another workgroup ever runs while this one waits, so the wait is
// short and the caller then summarizes that part itself. Its owner may be overwriting it just then,
// but only after every word of its mailbox is set, and the first write to a word wins. So a word is
// never computed from overwritten logits, and its bits do not depend on who computed it.
uint exchange(uint row, uint part, Summary s) {
  uint words = p.row.parts * SUMMARY_WORDS;
  Address mailboxes = at(p.mailboxes, row, words * 4);
  // Posting comes first, or the lanes that poll would hold up the lanes that post.
  for (uint word = THREAD; word < SUMMARY_WORDS; word += THREADS) {
    uint index = part * SUMMARY_WORDS + word;
    uint mine = summary_word(s, word);
    uint earlier = atomicCompSwap(Mailbox(mailboxes + index * 4).word, UNSENT, mine);
    summaries[MAX_SUBGROUPS * SUMMARY_WORDS + index] = earlier == UNSENT ? mine : earlier;
  }
  subgroupBarrier();
  // One allowance for all the words: old lavapipe ends a shader after 65,535 iterations.
  uint patience = p.patience;
  for (uint index = THREAD; index < words; index += THREADS) {
    if (index / SUMMARY_WORDS == part) continue;
    uint word = Mailbox(mailboxes + index * 4).word;
    for (; word == UNSENT && patience > 0; --patience) word = Mailbox(mailboxes + index * 4).word;
    summaries[MAX_SUBGROUPS * SUMMARY_WORDS + index] = word;
    if (word == UNSENT) atomicMin(missing_part, index / SUMMARY_WORDS);
  }
  barrier();
  return missing_part;
}

// `still_held` says whether `held` has this workgroup's own last batch.
Summary summarize_row(Walk walk, uint row, uint own_part, out bool still_held) {
  still_held = true;
  if (!SPLIT) return summarize_part(walk, 0);
  for (uint part = own_part;; still_held = false) {
    if (THREAD == 0) missing_part = NO_PART;
    part = exchange(row, part, summarize_part(walk, part));
    if (part == NO_PART) break;
    barrier();
  }
  return merge_shared(MAX_SUBGROUPS, p.row.parts);
}

void store_part_gradient(Walk walk, uint part, Factors f, bool still_held) {
  uint begin = part_begin(walk, part);
  uint end = part_begin(walk, part + 1);
  for (uint left = ceil_div(end - begin, BATCH_VECTORS); left > 0; --left, still_held = false) {
    uint first = begin + (left - 1) * BATCH_VECTORS;
    if (!still_held) load_batch(walk, first, end, true);
    store_batch_gradient(walk, first, end, f, false);
  }
  for (uint e = THREAD; part == 0 && e < walk.edges; e += THREADS) {
    uint c = edge_class(walk, e);
    store_one_gradient(walk, c, load_float(TYPE, walk.from, c), f, false);
  }
}

void main() {
  uint row = SPLIT ? group_index() / p.row.parts : group_index();
  uint part = SPLIT ? group_index() - row * p.row.parts : 0;
  if (row >= p.row.rows) return;
  Address logits = row_address(p.row.logits, row);
  // More alignment would make the order of the sums depend on the allocator.
  Walk walk = walk_of(logits, logits, 16);

  int target = State(at(p.row.state, row, STATE_BYTES)).target;
  float denominator = load_optional(p.loss.denominator, p.row.state, 1);
  if (target < 0) {
    if (!SHARD && part == 0 && THREAD == 0) store_invalid_row(row, target);
    if (GRADIENT) fill_part(walk, part, invalid_result(target));
    return;
  }
  bool has_target = handles(walk, part, target);
  float target_logit = has_target ? load_float(TYPE, logits, loadable(target)) : 0;
  float w = class_weight(loadable(target));

  bool still_held;
  Summary s = summarize_row(walk, row, part, still_held);
  Factors f = factors_of(s, w, denominator);
  if (has_target || SHARD && target == ON_ANOTHER_RANK && part == 0 && THREAD == 0) {
    vec4 slope;
    float target_x = capped(scaled(vec4(target_logit)), slope).x;
    if (SHARD) {
      Shard shard = Shard(at(p.loss.losses, row, SHARD_BYTES));
      s.best_class += ARGMAX ? p.first_class : 0;
      shard.summary = s;
      shard.target_x = target_x;
      shard.target_weight = has_target ? w : 0;
    } else {
      store_valid_row(row, s, target_x, w, f);
    }
  }
  if (!GRADIENT) return;
  float scale = stored_scale_of(f, s);
  f = Factors(f.top, f.softmax * scale, f.hit * scale, f.spread * scale);
  store_part_gradient(walk, part, f, still_held);
  if (has_target) store_one_gradient(walk, target, target_logit, f, true);
}
