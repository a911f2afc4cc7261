// A step of Adam, AdamW or SGD on lists of parameters, computed in float32. See table.glsl.
//
// The slots that are read tell whether there is momentum, or AMSGrad's largest variance. The
// gradient is written, unscaled, if there is a scale.
#include "parameters.h"

PUSH_CONSTANTS(StepParameters);

#include "table.glsl"

float rate;
float gradient_scale;
// Adam's corrections for starting from 0.
float momentum_correction;
float deviation_correction;

// 1 - e^x for x <= 0, without the cancellation that would cost the first steps most of their
// digits.
float one_minus_exp(float x) {
  float series = 1;
  [[unroll]] for (uint n = 9; n > 1; --n)
    series = 1 + series * x * (1.0 / n);
  return x > -0.5 ? -x * series : 1 - exp(max(x, -100));
}

void adam(inout vec4 x[SLOTS], vec4 gradient) {
  x[MOMENTUM] = lerp(x[MOMENTUM], gradient, vec4(p.momentum_share));
  x[VARIANCE] = p.beta2 * x[VARIANCE] + p.variance_share * gradient * gradient;
  x[MOST_VARIANCE] = maximum(x[MOST_VARIANCE], x[VARIANCE]);
  vec4 variance = has_slot(READS, MOST_VARIANCE) ? x[MOST_VARIANCE] : x[VARIANCE];
  x[PARAMETER] *= 1 - rate * p.parameter_decay;
  x[PARAMETER] -= rate * momentum_correction * x[MOMENTUM] /
                  (sqrt(variance) * deviation_correction + p.epsilon);
}

void sgd(inout vec4 x[SLOTS], vec4 gradient) {
  if (has_slot(READS, MOMENTUM)) {
    x[MOMENTUM] =
        p.first_step != 0 ? gradient : p.momentum * x[MOMENTUM] + p.momentum_share * gradient;
    gradient = p.nesterov != 0 ? gradient + p.momentum * x[MOMENTUM] : x[MOMENTUM];
  }
  x[PARAMETER] -= rate * gradient;
}

void update(inout uvec4 bits[SLOTS], bool vector) {
  [[unroll]] for (uint quad = 0; quad < VECTOR_QUADS; ++quad) {
    vec4 x[SLOTS];
    [[unroll]] for (uint slot = 0; slot < SLOTS; ++slot)
      x[slot] = get_quad(bits[slot], quad);
    if (has_slot(WRITES, GRADIENT)) x[GRADIENT] /= gradient_scale;
    vec4 gradient = p.sign * x[GRADIENT];
    if (p.gradient_decay != 0) gradient += p.gradient_decay * x[PARAMETER];
    if (OPERATION == ADAM) {
      adam(x, gradient);
    } else {
      sgd(x, gradient);
    }
    [[unroll]] for (uint slot = 0; slot < SLOTS; ++slot) {
      if (has_slot(WRITES, slot)) set_quad(bits[slot], quad, x[slot]);
    }
  }
}

void main() {
  if (own_group() >= p.table.end_group) return;
  if (load_optional(p.found_infinity, p.table.entries, 0) == 1) return;
  rate = load_optional(p.rate_tensor, p.table.entries, p.rate);
  gradient_scale = load_optional(p.gradient_scale, p.table.entries, 1);
  Entry entry = own_entry();
  if (OPERATION == ADAM) {
    float step = Float(entry.slots[STEP]).value;
    momentum_correction = 1 / one_minus_exp(step * p.log_beta1);
    deviation_correction = inversesqrt(one_minus_exp(step * p.log_beta2));
  }
  visit_own_part(entry);
}
