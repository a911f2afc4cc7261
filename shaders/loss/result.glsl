// From a whole row's summary to its loss and state. The including kernel's push constants `p` have
// `row`, and a LossProblem `loss`.
#include "summary.glsl"

float hit_weight(float w) {
  return SMOOTHED ? (1 - p.loss.smoothing) * w : w;
}

float spread_weight() {
  return SMOOTHED ? p.loss.smoothing / p.row.classes : 0;
}

// `w` is the target's weight.
Factors factors_of(Summary s, float w, float denominator) {
  float softmax = hit_weight(w) + spread_weight() * s.weight;
  if (p.loss.z_loss != 0) softmax += 2 * p.loss.z_loss * w * (s.top + accurate_log(s.sum));
  float mean = 1 / denominator;
  return Factors(s.top, softmax / s.sum * mean, hit_weight(w) * mean, spread_weight() * mean);
}

// With CHOOSE_SCALE, the power of two that lifts the gradient to just under float16's limit, unless
// the caller's scale is safe: it cannot overflow, and is near that one or as large as a loss scale.
float stored_scale_of(Factors f, Summary s) {
  if (!CHOOSE_SCALE) return p.loss.grad_scale;
  float bound = abs(f.softmax) * s.sum + abs(f.hit) + abs(f.spread * s.weight);
  if (SCALED) bound *= abs(p.row.logit_scale);
  int exponent = int(floatBitsToUint(bound) >> 23 & 0xFF) - 127;
  float best = uintBitsToFloat(uint(clamp(14 - exponent, -60, 60) + 127) << 23);
  float given = abs(p.loss.grad_scale);
  return given >= min(best / 128, 16384) && given * bound <= 65504 ? p.loss.grad_scale : best;
}

void store_row(uint row, float loss, float lse, uint prediction, Factors f, float stored_scale) {
  State state = State(at(p.row.state, row, STATE_BYTES));
  state.top = f.top;
  state.softmax = f.softmax;
  state.hit = f.hit;
  state.spread = f.spread;
  state.stored_scale = stored_scale;
  Float(at(p.loss.losses, row, 4)).value = loss;
  if (ARGMAX) Pair(at(p.loss.stats, row, 8)).value = uvec2(floatBitsToUint(lse), prediction);
}

void store_valid_row(uint row, Summary s, float target_x, float w, Factors f) {
  float log_sum = accurate_log(s.sum);
  float lse = s.top + log_sum;
  precise float below = s.top - target_x;
  float loss = hit_weight(w) * (below + log_sum);
  if (SMOOTHED) loss += spread_weight() * (s.gap + s.weight * log_sum);
  if (p.loss.z_loss != 0) loss += p.loss.z_loss * w * lse * lse;
  // One +inf spoils the sum and so the loss, as in torch, but not the log-sum-exp.
  if (ARGMAX && !CAPPED && s.best == order_key(FLOAT_INFINITY)) lse = FLOAT_INFINITY;
  store_row(row, loss, lse, s.best_class, f, stored_scale_of(f, s));
}

void store_invalid_row(uint row, int target) {
  store_row(row, invalid_result(target), invalid_result(target), -1, Factors(0, 0, 0, 0),
            p.loss.grad_scale);
}
