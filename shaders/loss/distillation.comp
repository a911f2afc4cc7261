// Each row's divergence between a student q and a teacher t and, with GRADIENT, dLogits written
// over the student's logits. With m = beta * t + (1 - beta) * q, the loss is KL(t || q) for a beta
// of 0, KL(q || t) for 1, and beta * KL(t || m) + (1 - beta) * KL(q || m) between them. Grid: a
// workgroup for each row.
#include "parameters.h"
PUSH_CONSTANTS(DistillParameters);
#include "sweeps.glsl"

Address student;
Address teacher;
vec2 tops;
vec2 log_sums;

mat2x4 below_tops(uint quad) {
  return mat2x4(rounded_difference(load_logits(TYPE, student, quad), tops.x),
                rounded_difference(load_logits(WEIGHT_TYPE, teacher, quad), tops.y));
}

// What some classes add to the loss: the student's part is q * dLoss/dq.
struct Terms {
  vec4 q;
  vec4 t;
  vec4 of_student;
  vec4 of_teacher;
};

Terms terms_of(uint quad) {
  mat2x4 below = below_tops(quad);
  vec4 log_q = below[0] - log_sums.x;
  vec4 log_t = below[1] - log_sums.y;
  vec4 q = exp2(log_q * LOG2_E);
  vec4 t = exp2(log_t * LOG2_E);
  if (p.beta == 0) return Terms(q, t, vec4(0), weighted(t, log_t - log_q));
  if (p.beta == 1) return Terms(q, t, weighted(q, log_q - log_t), vec4(0));
  vec4 larger = max(log_q, log_t);
  log_q -= larger;
  log_t -= larger;
  vec4 log_m = log(p.beta * exp2(log_t * LOG2_E) + (1 - p.beta) * exp2(log_q * LOG2_E));
  return Terms(q, t, (1 - p.beta) * weighted(q, log_q - log_m),
               p.beta * weighted(t, log_t - log_m));
}

void main() {
  uint row = group_index();
  if (row >= p.row.rows) return;
  student = row_address(p.row.logits, row);
  teacher = row_address(p.teacher, row);
  if (load_index(p.target, row, 8) < 0) {
    if (THREAD == 0) Float(at(p.losses, row, 4)).value = 0;
    if (GRADIENT) FOR_OWN_QUADS(quad) store_gradient(student, quad, vec4(0));
    return;
  }

  uvec4 best = uvec4(0);
  FOR_OWN_QUADS(quad) {
    best.x = max(best.x, largest_key(load_logits(TYPE, student, quad)));
    best.y = max(best.y, largest_key(load_logits(WEIGHT_TYPE, teacher, quad)));
  }
  best = row_max(best);
  tops = vec2(value_of_key(best.x), value_of_key(best.y));

  vec4 sums = vec4(0);
  FOR_OWN_QUADS(quad) {
    mat2x4 below = below_tops(quad);
    sums.xy += vec2(sum_of(exp2(below[0] * LOG2_E)), sum_of(exp2(below[1] * LOG2_E)));
  }
  sums = row_sum(sums);
  log_sums = vec2(accurate_log(sums.x), accurate_log(sums.y));

  sums = vec4(0);
  FOR_OWN_QUADS(quad) {
    Terms terms = terms_of(quad);
    sums.xy += vec2(sum_of(terms.of_student), sum_of(terms.of_teacher));
  }
  sums = row_sum(sums);
  if (THREAD == 0) Float(at(p.losses, row, 4)).value = sums.x + sums.y;
  if (!GRADIENT) return;

  float factor = Float(at(p.upstream, row, p.upstream_stride)).value * p.row.logit_scale;
  FOR_OWN_QUADS(quad) {
    Terms terms = terms_of(quad);
    vec4 gradient = p.beta == 0 ? terms.q - terms.t : terms.of_student - terms.q * sums.x;
    store_gradient(student, quad, gradient * factor);
  }
}
