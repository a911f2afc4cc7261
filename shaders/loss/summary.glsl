// The online softmax: a summary of some classes that merges with others in any grouping.
#include "row.glsl"
#include "reduce.glsl"

const uint NO_CLASS = 0x7FFFFFFFu;
const Summary NOTHING = Summary(-FLOAT_MAX, 0, 0, 0, 0, NO_CLASS);

void consider(inout Summary s, uint key, uint c) {
  if (key > s.best || key == s.best && c < s.best_class) {
    s.best = key;
    s.best_class = c;
  }
}

void raise_top(inout Summary s, float top) {
  if (!(top > s.top)) return;
  precise float rise = top - s.top;
  s.sum *= exp2(-rise * LOG2_E);
  if (SMOOTHED && s.weight != 0) s.gap += rise * s.weight;
  s.top = top;
}

void merge(inout Summary s, Summary other) {
  raise_top(s, other.top);
  raise_top(other, s.top);
  s.sum += other.sum;
  s.gap += other.gap;
  s.weight += other.weight;
  if (ARGMAX) consider(s, other.best, other.best_class);
}

void add_class(inout Summary s, float logit, uint c) {
  vec4 slope;
  vec4 x = scaled(vec4(logit));
  if (ARGMAX) consider(s, order_key(x.x), c);
  x = capped(x, slope);
  raise_top(s, x.x);
  precise float below = x.x - s.top;
  s.sum += exp2(below * LOG2_E);
  if (!SMOOTHED) return;
  s.gap -= class_weight(c) * below;
  s.weight += class_weight(c);
}

void add_vector(inout Summary s, uvec4 vector, uint c) {
  vec4 x[VECTOR_QUADS];
  float top = -FLOAT_MAX;
  [[unroll]] for (uint q = 0; q < VECTOR_QUADS; ++q) {
    vec4 slope;
    x[q] = scaled(get_quad(vector, q));
    // Before the cap, which rounds distinct large logits to one value.
    if (ARGMAX) {
      [[unroll]] for (uint i = 0; i < 4; ++i)
        consider(s, order_key(x[q][i]), c + 4 * q + i);
    }
    x[q] = capped(x[q], slope);
    top = max(top, max_of(x[q]));
  }
  raise_top(s, top);
  [[unroll]] for (uint q = 0; q < VECTOR_QUADS; ++q) {
    vec4 below = rounded_difference(x[q], s.top);
    s.sum += sum_of(exp2(below * LOG2_E));
    if (!SMOOTHED) continue;
    vec4 weights = quad_weights(c + 4 * q);
    s.gap -= sum_of(weights * below);
    s.weight += sum_of(weights);
  }
}

Summary across_subgroup(Summary s) {
  raise_top(s, subgroupMax(s.top));
  s.sum = subgroupAdd(s.sum);
  if (SMOOTHED) {
    s.gap = subgroupAdd(s.gap);
    s.weight = subgroupAdd(s.weight);
  }
  if (ARGMAX) {
    uint best = subgroupMax(s.best);
    s.best_class = subgroupMin(s.best == best ? s.best_class : NO_CLASS);
    s.best = best;
  }
  return s;
}

// A summary as words, without the fields of options that are off.
const uint SUMMARY_WORDS = 2 + (SMOOTHED ? 2 : 0) + (ARGMAX ? 2 : 0);

uint summary_word(Summary s, uint word) {
  if (ARGMAX && word >= SUMMARY_WORDS - 2) return word == SUMMARY_WORDS - 2 ? s.best : s.best_class;
  float field = word == 0 ? s.top : word == 1 ? s.sum : word == 2 ? s.gap : s.weight;
  return floatBitsToUint(isnan(field) ? FLOAT_NAN : field);
}

// One slot for each subgroup, then one for each part.
shared uint summaries[(MAX_SUBGROUPS + MAX_PARTS) * SUMMARY_WORDS];

// Every thread gets the merge of some consecutive slots.
Summary merge_shared(uint first, uint count) {
  Summary total = NOTHING;
  uint lanes = lane_count();
  for (uint i = lane_rank(); i < count; i += lanes) {
    uint base = (first + i) * SUMMARY_WORDS;
    Summary s = NOTHING;
    s.top = uintBitsToFloat(summaries[base]);
    s.sum = uintBitsToFloat(summaries[base + 1]);
    if (SMOOTHED) {
      s.gap = uintBitsToFloat(summaries[base + 2]);
      s.weight = uintBitsToFloat(summaries[base + 3]);
    }
    if (ARGMAX) {
      s.best = summaries[base + SUMMARY_WORDS - 2];
      s.best_class = summaries[base + SUMMARY_WORDS - 1];
    }
    merge(total, s);
  }
  return across_subgroup(total);
}

// Needs a barrier between one call and the next.
Summary across_workgroup(Summary s) {
  s = across_subgroup(s);
  if (subgroupElect()) {
    [[unroll]] for (uint word = 0; word < SUMMARY_WORDS; ++word) {
      summaries[gl_SubgroupID * SUMMARY_WORDS + word] = summary_word(s, word);
    }
  }
  barrier();
  return merge_shared(0, gl_NumSubgroups);
}
