// Merges the splits of attention.comp. A workgroup for each query head of each token; SHARERS
// threads share each quad of it.
#include "attention.glsl"

const uint SHARERS = THREADS / HEAD_QUADS;
const uint HELD = 4;

struct Part {
  vec4 total;
  float top;
  float sum;
};
const Part EMPTY = Part(vec4(0), -FLOAT_MAX, 0);

shared Part parts[THREADS];

Part merged(Part a, Part b) {
  float top = max(a.top, b.top);
  vec2 factors = exp2(vec2(a.top, b.top) - top);
  return Part(a.total * factors.x + b.total * factors.y, top,
              a.sum * factors.x + b.sum * factors.y);
}

Part load_part(uint row, uint split, uint quad) {
  uint64_t part = uint64_t(row) * p.splits + min(split, p.splits - 1);
  vec2 softmax = uintBitsToFloat(Pair(p.split_softmaxes + part * 8).value);
  vec4 total = uintBitsToFloat(Vector(p.split_results + (part * HEAD_QUADS + quad) * 16).value);
  return split < p.splits ? Part(total, softmax.x, softmax.y) : EMPTY;
}

void main() {
  uint row = group_index();
  if (row >= p.sequences * p.tokens * p.heads * p.group) return;
  uint quad = gl_LocalInvocationIndex % HEAD_QUADS;
  uint way = gl_LocalInvocationIndex / HEAD_QUADS;
  Part part = EMPTY;
  for (uint first = way; first < p.splits; first += HELD * SHARERS) {
    Part held[HELD];
    [[unroll]] for (uint i = 0; i < HELD; ++i)
      held[i] = load_part(row, first + i * SHARERS, quad);
    [[unroll]] for (uint i = 0; i < HELD; ++i)
      part = merged(part, held[i]);
  }
  [[dont_unroll]] for (uint left = min(SHARERS, p.splits); left > 1; left = (left + 1) / 2) {
    uint kept = (left + 1) / 2;
    if (way >= kept && way < left) parts[gl_LocalInvocationIndex] = part;
    barrier();
    if (way + kept < left) part = merged(part, parts[(way + kept) * HEAD_QUADS + quad]);
  }
  if (way != 0) return;
  store_quad(result_of(row), quad, V_DIM, part.total * normalizer(part.sum));
}
