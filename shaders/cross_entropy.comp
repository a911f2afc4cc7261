// Each row's loss and state and, with GRADIENT, dLoss/dLogits written over the logits.
//
// Grid: rows * parts workgroups (see common/cross_entropy_row.glsl). The last batch of a part is
// still in registers when the softmax is known, so a part of one batch is read once and written
// once. Longer parts are read again backwards, while they are most likely to be cached.
// Needs the targets that cross_entropy_targets.comp left in the state.
#version 460
#include "common/base.glsl"
#include "common/cross_entropy_problem.glsl"

layout(constant_id = 9) const bool GRADIENT = false;
layout(constant_id = 10) const bool SPLIT = false;  // parts > 1
layout(constant_id = 11) const bool CHOOSE_SCALE = false;

struct Parameters {
  RowProblem row;
  Address losses;
  Address stats;        // ARGMAX: each row's lse and prediction
  Address denominator;  // of the mean, or 0
  Address mailboxes;    // SPLIT: a summary for each part of each row, filled with UNSENT
  float smoothing;
  float z_loss;
  float grad_scale;
  uint patience;
};
PUSH_CONSTANTS(Parameters p);

#include "common/cross_entropy_row.glsl"
#include "common/cross_entropy_summary.glsl"

layout(buffer_reference, buffer_reference_align = 4) coherent volatile buffer Mailbox {
  uint word;
};
const uint UNSENT = 0xFFFFFFFFu;  // no summary word has this value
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
  for (uint index = THREAD; index < words; index += THREADS) {
    if (index / SUMMARY_WORDS == part) continue;
    uint word = UNSENT;
    for (uint poll = 0; poll <= p.patience && word == UNSENT; ++poll) {
      word = Mailbox(mailboxes + index * 4).word;
    }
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

// Drivers' log has an absolute error near 1, which would swamp the loss of a confident row.
float accurate_log(float x) {
  if (!(x < 1.5 && x > 0.5)) return log(x);
  float z = (x - 1) / (x + 1);
  float s = z * z;
  return 2 * z * (1 + s * (1.0 / 3 + s * (1.0 / 5 + s * (1.0 / 7 + s * (1.0 / 9)))));
}

// The power of two that lifts the row's gradient to just under float16's largest numbers.
float chosen_scale(Factors f, Summary s) {
  float bound = abs(f.softmax) * s.sum + abs(f.hit) + abs(f.spread * s.weight);
  if (SCALED) bound *= abs(p.row.logit_scale);
  int exponent = int(floatBitsToUint(bound) >> 23 & 0xFF) - 127;
  return uintBitsToFloat(uint(clamp(14 - exponent, -60, 60) + 127) << 23);
}

void store_row(uint row, float loss, float lse, uint prediction, Factors f, float stored_scale) {
  State state = State(at(p.row.state, row, STATE_BYTES));
  state.top = f.top;
  state.softmax = f.softmax;
  state.hit = f.hit;
  state.spread = f.spread;
  state.stored_scale = stored_scale;
  Float(at(p.losses, row, 4)).value = loss;
  if (ARGMAX) Pair(at(p.stats, row, 8)).value = uvec2(floatBitsToUint(lse), prediction);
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
  float denominator = load_optional(p.denominator, p.row.state, 1);
  if (target < 0) {
    float result = target == IGNORED ? 0 : FLOAT_NAN;
    if (part == 0 && THREAD == 0) store_row(row, result, result, -1, Factors(0, 0, 0, 0), 1);
    if (GRADIENT) fill_part(walk, part, result);
    return;
  }
  bool has_target = handles(walk, part, target);
  float target_logit = has_target ? load_float(TYPE, logits, target) : 0;
  float w = class_weight(target);

  bool still_held;
  Summary s = summarize_row(walk, row, part, still_held);

  float log_sum = accurate_log(s.sum);
  float lse = s.top + log_sum;
  float hit = SMOOTHED ? (1 - p.smoothing) * w : w;
  float spread = SMOOTHED ? p.smoothing / p.row.classes : 0;
  float z_slope = p.z_loss != 0 ? p.z_loss * w * lse : 0;
  float mean = 1 / denominator;
  Factors f = Factors(s.top, (hit + spread * s.weight + 2 * z_slope) / s.sum * mean, hit * mean,
                      spread * mean);
  float scale = CHOOSE_SCALE ? chosen_scale(f, s) : p.grad_scale;

  if (has_target) {
    vec4 slope;
    precise float below = s.top - capped(scaled(vec4(target_logit)), slope).x;
    float loss = hit * (below + log_sum);
    if (SMOOTHED) loss += spread * (s.gap + s.weight * log_sum);
    if (p.z_loss != 0) loss += z_slope * lse;
    store_row(row, loss, lse, s.best_class, f, scale);
  }
  if (!GRADIENT) return;
  f = Factors(f.top, f.softmax * scale, f.hit * scale, f.spread * scale);
  store_part_gradient(walk, part, f, still_held);
  if (has_target) store_one_gradient(walk, target, target_logit, f, true);
}
