// The loss for probability targets, and for logits whose classes lie apart, as those of images do.
// With y the target distribution and a[c] = w[c] * ((1 - smoothing) * y[c] + smoothing / classes),
//   loss = sum(a[c] * (lse - x[c])) + z_loss * sum(w[c] * y[c]) * lse^2.
//
// A thread works on quads: four neighbouring classes of one row or, where classes lie apart, one
// class of four neighbouring rows. A team of WAYS threads takes turns over the classes, HELD quads
// each at a time. The last batch is still in registers when the softmax is known, and earlier ones
// are read again, backwards. Grid: a team for each row, or for each four.
#include "general.h"
PUSH_CONSTANTS(Parameters);
#include "logits.glsl"
#include "targets.glsl"

const uint TEAMS = THREADS / WAYS;
const uint WAY_STEP = ALONG_CLASSES ? 1 : TEAMS;
const uint BATCH = WAYS * HELD;
const bool PROBABILITIES = TARGET_TYPE != ABSENT;
const bool RAGGED = ALONG_CLASSES && WHOLE_QUADS == false;  // a quad may pass the last class

uint thread;
uint way;
uint outer;
uint inner;
uint steps;
bool is_real;
uvec4 rows;
uvec4 targets;
Planes logits;
Planes probabilities;
Planes gradient;
// As they are stored, which for 16 bits takes half the registers.
uvec4 held[HELD];
uvec4 held_targets[HELD];

uvec4 run_from(uint first, bool advances) {
  uvec4 run = uvec4(first);
  if (advances) run += uvec4(0, 1, 2, 3);
  return run;
}

uvec4 classes_of(uint step) {
  return run_from(ALONG_CLASSES ? 4 * step : step, ALONG_CLASSES);
}

bool is_step(uint step) {
  return EXACT || step < steps;
}

// Of a step that exists.
bvec4 are_classes(uint step) {
  return RAGGED ? lessThan(classes_of(step), uvec4(p.classes)) : bvec4(true);
}

uint items_in(uint step) {
  return ALONG_CLASSES ? p.classes - 4 * step : p.inners - inner;
}

Address quad_address(Planes planes, uint bytes, uint step) {
  Address start = planes.address + outer * planes.outer;
  return ALONG_CLASSES ? at(start + inner * planes.across, step, 4 * bytes)
                       : at(start + step * planes.across, inner, bytes);
}

// A step past the end repeats the last one, so that no load waits behind a branch.
uvec4 load(Planes planes, uint type, uint step) {
  if (EXACT == false) step = min(step, steps - 1);
  uint bytes = type == FLOAT32 ? 4 : 2;
  Address address = quad_address(planes, bytes, step);
  if (WHOLE_QUADS) return load_unit(address, 4 * bytes);
  vec4 x;
  [[unroll]] for (uint i = 0; i < 4; ++i)
    x[i] = load_float(type, address, min(i, items_in(step) - 1));
  return floatBitsToUint(x);
}

vec4 values_of(uint type, uvec4 loaded) {
  return WHOLE_QUADS ? get_quad(type, loaded, 0) : uintBitsToFloat(loaded);
}

void store(Planes planes, bool as_float32, uint step, vec4 x) {
  if (!is_real) return;
  uint bytes = as_float32 ? 4 : ITEM_BYTES;
  Address address = quad_address(planes, bytes, step);
  uvec4 bits = floatBitsToUint(x);
  if (WHOLE_QUADS) {
    if (!as_float32) set_moderate_quad(bits, 0, x);
    store_unit(address, 4 * bytes, bits);
    return;
  }
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    if (i >= items_in(step)) continue;
    if (as_float32) Word(address + 4 * i).value = bits[i];
    if (!as_float32) store_float(address, i, x[i]);
  }
}

void load_batch(uint first) {
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    held[i] = load(logits, TYPE, first + i * WAYS);
    if (PROBABILITIES) held_targets[i] = load(probabilities, TARGET_TYPE, first + i * WAYS);
  }
}

vec4 load_by_row(Address first, uint stride) {
  vec4 values;
  [[unroll]] for (uint i = 0; i < 4; ++i)
    values[i] = Float(at(first, rows[i], stride)).value;
  return values;
}

void store_by_row(Address first, uint stride, uvec4 bits) {
  Address own = at(first, rows.x, stride);
  if (ALONG_CLASSES == false && WHOLE_QUADS && stride == 4 && uint(own) % 16 == 0) {
    if (is_real && way == 0) Vector(own).value = bits;
    return;
  }
  [[unroll]] for (uint i = 0; i < (ALONG_CLASSES ? 1 : 4); ++i) {
    if (is_real && way == 0 && inner + i < p.inners)
      Word(at(first, rows[i], stride)).value = bits[i];
  }
}

vec4 weights_of(uvec4 classes) {
  vec4 weights = vec4(1);
  [[unroll]] for (uint i = 0; WEIGHT_TYPE != ABSENT && i < 4; ++i)
    weights[i] = load_float(WEIGHT_TYPE, p.problem.weight, min(classes[i], p.classes - 1));
  return weights;
}

vec4 hits_of(uint i, uint step) {
  if (PROBABILITIES) return values_of(TARGET_TYPE, held_targets[i]);
  return vec4(equal(classes_of(step), targets));
}

vec4 smoothed(vec4 hits) {
  return SMOOTHED ? (1 - p.smoothing) * hits + p.smoothing / p.classes : hits;
}

const uint SUM = 0;
const uint MAXIMUM = 1;
const uint LARGEST_KEY = 2;

uvec4 combined(uint how, uvec4 a, uvec4 b) {
  if (how == LARGEST_KEY) return max(a, b);
  vec4 x = uintBitsToFloat(a);
  vec4 y = uintBitsToFloat(b);
  return floatBitsToUint(how == SUM ? x + y : max(x, y));
}

shared uvec4 exchanged[WAYS > SHUFFLED ? THREADS : 1];

// Over a row's classes: within subgroups, and then eight at a time. All of the row's threads get
// the same bits.
uvec4 across_row(uint how, uvec4 value) {
  if (ALONG_CLASSES) {
    value = combined(how, value.xzxz, value.ywyw);
    value = combined(how, value.xxxx, value.yyyy);
  }
  [[unroll]] for (uint step = 1; step < SHUFFLED; step *= 2)
    value = combined(how, value, subgroupShuffleXor(value.x, step).xxxx);
  [[unroll]] for (uint span = SHUFFLED; span < WAYS; span *= 8) {
    barrier();
    exchanged[thread] = value;
    barrier();
    uint first = thread - way / span % 8 * span * WAY_STEP;
    value = exchanged[first];
    [[unroll]] for (uint i = 1; i < 8; ++i) {
      if (i * span < WAYS) value = combined(how, value, exchanged[first + i * span * WAY_STEP]);
    }
  }
  return value;
}

vec4 across_row(uint how, vec4 value) {
  return uintBitsToFloat(across_row(how, floatBitsToUint(value)));
}

// The online softmax, as in summary.glsl. `gap` is the sum of a * (top - x).
vec4 top = vec4(-FLOAT_MAX);
vec4 sum = vec4(0);
vec4 gap = vec4(0);
vec4 weight = vec4(0);
vec4 hit_weight = vec4(0);
uvec4 best = uvec4(0);
uvec4 best_class = uvec4(0);

vec4 below_top(vec4 x) {
  if (COSTLY_PRECISE) return x - top;
  precise vec4 difference = x - top;
  return difference;
}

void raise_top(vec4 higher) {
  vec4 rise = below_top(higher);
  sum *= exp2(-rise * LOG2_E);
  gap += mix(rise * weight, vec4(0), equal(weight, vec4(0)));
  top = higher;
}

void summarize_batch(uint first) {
  vec4 x[HELD];
  vec4 highest = top;
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint step = first + i * WAYS;
    if (!is_step(step)) continue;
    x[i] = mix(vec4(-FLOAT_INFINITY), scaled(values_of(TYPE, held[i])), are_classes(step));
    // Before the cap, which rounds distinct large logits to one value.
    [[unroll]] for (uint j = 0; ARGMAX && j < 4; ++j) {
      best_class[j] = order_key(x[i][j]) > best[j] ? classes_of(step)[j] : best_class[j];
      best[j] = max(best[j], order_key(x[i][j]));
    }
    vec4 slope;
    x[i] = capped(x[i], slope);
    highest = max(highest, x[i]);
  }
  raise_top(highest);
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint step = first + i * WAYS;
    if (!is_step(step)) continue;
    vec4 below = below_top(x[i]);
    vec4 weights = mix(vec4(0), weights_of(classes_of(step)), are_classes(step));
    vec4 hits = mix(vec4(0), hits_of(i, step), are_classes(step));
    vec4 a = weights * smoothed(hits);
    bvec4 counted = notEqual(hits, vec4(0));
    if (PROBABILITIES || SMOOTHED) counted = are_classes(step);
    sum += exp2(below * LOG2_E);
    gap -= mix(vec4(0), a * below, counted);
    weight += a;
    hit_weight += weights * hits;
  }
}

vec4 log_sum;
vec4 softmax;
// 0 for an ignored row and NaN for one whose target is out of range.
bvec4 is_invalid = bvec4(false);
vec4 invalid_result = vec4(0);

void read_targets() {
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    int64_t target = load_target(p.problem.indices, rows[i], INDEX_BYTES);
    bool ignored = target == p.problem.ignore_index;
    is_invalid[i] = ignored || uint64_t(target) >= p.classes;
    invalid_result[i] = ignored ? 0 : FLOAT_NAN;
    targets[i] = uint(target);
  }
}

void summarize(uint batches) {
  for (uint batch = 0; batch < batches; ++batch) {
    load_batch(batch * BATCH + way);
    summarize_batch(batch * BATCH + way);
  }
  if (ALONG_CLASSES || WAYS > 1) raise_top(across_row(MAXIMUM, top));
  sum = across_row(SUM, sum);
  if (LOSS) gap = across_row(SUM, gap);
  hit_weight = PROBABILITIES ? across_row(SUM, hit_weight) : weights_of(targets);
  if (SMOOTHED) weight = across_row(SUM, weight);
  if (SMOOTHED == false) weight = hit_weight;
  [[unroll]] for (uint i = 0; i < 4; ++i)
    log_sum[i] = accurate_log(sum[i]);
  softmax = weight;
  if (p.z_loss != 0) softmax += 2 * p.z_loss * hit_weight * (top + log_sum);
  softmax /= sum;
}

void store_losses() {
  vec4 lse = top + log_sum;
  vec4 loss = gap + weight * log_sum;
  if (p.z_loss != 0) loss += p.z_loss * hit_weight * lse * lse;
  store_by_row(p.problem.losses, 4, floatBitsToUint(mix(loss, invalid_result, is_invalid)));
  if (HAS_STATE) {
    store_by_row(p.problem.state, 4 * STATE_FLOATS, floatBitsToUint(top));
    store_by_row(p.problem.state + 4, 4 * STATE_FLOATS, floatBitsToUint(log_sum));
    store_by_row(p.problem.state + 8, 4 * STATE_FLOATS, floatBitsToUint(softmax));
  }
  if (ARGMAX) {
    uvec4 largest = across_row(LARGEST_KEY, best);
    uvec4 lowest = ~across_row(LARGEST_KEY, mix(uvec4(0), ~best_class, equal(best, largest)));
    // One +inf spoils the sum and so the loss, as in torch, but not the log-sum-exp.
    lse = mix(lse, top, equal(largest, uvec4(CAPPED ? 0 : order_key(FLOAT_INFINITY))));
    store_by_row(p.problem.stats, 8, floatBitsToUint(mix(lse, invalid_result, is_invalid)));
    store_by_row(p.problem.stats + 4, 8, mix(lowest, uvec4(0xFFFFFFFFu), is_invalid));
  }
}

void store_batch_gradients(uint first, vec4 factor) {
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint step = first + i * WAYS;
    if (!is_step(step)) continue;
    vec4 slope;
    vec4 below = below_top(capped(scaled(values_of(TYPE, held[i])), slope));
    vec4 weights = weights_of(classes_of(step));
    if (GRADIENT) {
      vec4 g = exp2(below * LOG2_E) * softmax - weights * smoothed(hits_of(i, step));
      g *= slope * (factor * p.row.logit_scale);
      store(gradient, false, step, mix(g, invalid_result, is_invalid));
    }
    if (TARGET_GRADIENT) {
      vec4 g = (1 - p.smoothing) * (log_sum - below);
      if (p.z_loss != 0) g += p.z_loss * (top + log_sum) * (top + log_sum);
      store(p.problem.target_gradient, true, step, g * weights * factor);
    }
  }
}

void rescale(uint batches) {
  vec4 upstream = load_by_row(p.problem.upstream, p.upstream_stride);
  if (upstream == vec4(p.grad_scale)) return;
  for (uint batch = 0; batch < batches; ++batch) {
    load_batch(batch * BATCH + way);
    [[unroll]] for (uint i = 0; i < HELD; ++i) {
      uint step = batch * BATCH + way + i * WAYS;
      vec4 x = values_of(TYPE, held[i]);
      if (is_step(step))
        store(logits, false, step, mix(x * (upstream / p.grad_scale), x, equal(x, vec4(0))));
    }
  }
}

void main() {
  uint units = ALONG_CLASSES ? p.inners : ceil_div(p.inners, 4);
  if (group_index() * TEAMS >= p.outers * units) return;
  thread = THREAD_INDEX(SHUFFLED > 1);
  way = thread / WAY_STEP % WAYS;
  uint unit = group_index() * TEAMS + (ALONG_CLASSES ? thread / WAYS : thread % TEAMS);
  is_real = unit < p.outers * units;
  unit = min(unit, p.outers * units - 1);
  outer = unit / units;
  inner = (unit - outer * units) * (ALONG_CLASSES ? 1 : 4);
  rows = p.first_row + outer * p.outer_rows +
         min(run_from(inner, ALONG_CLASSES == false), p.inners - 1);
  steps = ALONG_CLASSES ? ceil_div(p.classes, 4) : p.classes;
  uint batches = EXACT ? 1 : ceil_div(steps, BATCH);
  logits = p.problem.logits;
  probabilities = p.problem.probabilities;
  gradient = p.problem.gradient;
  if (RESCALE) {
    rescale(batches);
    return;
  }

  if (TARGET_TYPE == ABSENT) read_targets();
  bool still_held = true;
  if (LOSS) {
    summarize(batches);
    store_losses();
  } else if (HAS_STATE) {
    top = load_by_row(p.problem.state, 4 * STATE_FLOATS);
    log_sum = load_by_row(p.problem.state + 4, 4 * STATE_FLOATS);
    softmax = load_by_row(p.problem.state + 8, 4 * STATE_FLOATS);
    still_held = false;
  } else {
    summarize(batches);
  }
  if (GRADIENT || TARGET_GRADIENT) {
    vec4 factor = vec4(p.grad_scale);
    if (LOSS == false) factor = load_by_row(p.problem.upstream, p.upstream_stride);
    factor /= Float(p.problem.denominator).value;
    for (uint left = batches; left > 0; --left, still_held = false) {
      if (!still_held) load_batch((left - 1) * BATCH + way);
      store_batch_gradients((left - 1) * BATCH + way, factor);
    }
  }
}
