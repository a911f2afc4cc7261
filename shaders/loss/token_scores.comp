// linear_log_probs' results for each row or, with GRADIENT, dLogits written over the logits:
//   dLogProb/dx[c] = (c == target) - p[c],  dEntropy/dx[c] = -p[c] * (log p[c] + entropy).
// Grid: a workgroup for each row.
#include "parameters.h"
PUSH_CONSTANTS(TokenParameters);
#include "../common/fault.glsl"
#include "sweeps.glsl"

void store_results(uint row, vec4 results, uint prediction) {
  Pair(at(p.scores, row, 8)).value = floatBitsToUint(results.xy);
  Address stats = at(p.stats, row, 12);
  Float(stats).value = results.z;
  Float(stats + 4).value = results.w;
  Word(stats + 8).value = prediction;
}

void fill_row(uint row, Address logits, float value) {
  if (GRADIENT) {
    FOR_OWN_QUADS(quad) store_gradient(logits, quad, vec4(value));
  } else if (THREAD == 0) {
    store_results(row, vec4(value), -1);
  }
}

void main() {
  uint row = group_index();
  if (row >= p.row.rows) return;
  Address logits = row_address(p.row.logits, row);
  int64_t target = load_index(p.target, row, 8);
  bool ignored = target == p.ignore_index;
  if (ignored || uint64_t(target) >= p.row.classes) {
    if (!ignored && THREAD == 0) raise_fault(p.fault, target, p.row.classes);
    fill_row(row, logits, ignored ? 0 : FLOAT_NAN);
    return;
  }

  // Before the cap, which rounds distinct large logits to one value.
  uint best = 0;
  FOR_OWN_QUADS(quad) best = max(best, largest_key(load_logits(TYPE, logits, quad)));
  best = row_max(uvec4(best)).x;
  vec4 slope;
  float top = capped(vec4(value_of_key(best)), slope).x;

  // Of e = exp(x - top), of e * (x - top), of e * e, and of x over the number of classes.
  vec4 sums = vec4(0);
  uint prediction = 0xFFFFFFFFu;
  float share_of_mean = 1 / float(p.row.classes);
  FOR_OWN_QUADS(quad) {
    vec4 uncapped = load_logits(TYPE, logits, quad);
    vec4 x = capped(uncapped, slope);
    vec4 below = rounded_difference(x, top);
    vec4 e = exp2(below * LOG2_E);
    sums += vec4(sum_of(e), sum_of(weighted(e, below)), dot(e, e),
                 sum_of(mix(vec4(0), x * share_of_mean, are_classes(quad))));
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      if (!GRADIENT && order_key(uncapped[i]) == best) prediction = min(prediction, 4 * quad + i);
    }
  }
  sums = row_sum(sums);
  float log_sum = accurate_log(sums.x);
  float mean_below = sums.y / sums.x;

  if (!GRADIENT) {
    prediction = ~row_max(uvec4(~prediction)).x;
    vec4 x = capped(scaled(vec4(load_float(TYPE, logits, uint(target)))), slope);
    vec4 results = vec4(rounded_difference(x, top).x - log_sum, log_sum - mean_below, sums.w,
                        accurate_log(sums.z) - 2 * log_sum);
    if (THREAD == 0) store_results(row, results, prediction);
    return;
  }
  vec2 upstream =
      vec2(load_float(FLOAT32, p.scores, 2 * row), load_float(FLOAT32, p.scores, 2 * row + 1));
  FOR_OWN_QUADS(quad) {
    vec4 below = rounded_difference(capped(load_logits(TYPE, logits, quad), slope), top);
    vec4 probabilities = exp2(below * LOG2_E) / sums.x;
    vec4 hit = vec4(equal(classes_of(quad), uvec4(uint(target))));
    vec4 gradient = upstream.x * (hit - probabilities) -
                    upstream.y * weighted(probabilities, below - mean_below);
    store_gradient(logits, quad, gradient * slope * p.row.logit_scale);
  }
}
