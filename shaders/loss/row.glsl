// How the loss kernels walk a row of logits, and the gradient that they write over it.
//
// A row is whole 16-byte vectors plus the few `edge` elements before and after them. It is cut
// into `parts`, one workgroup each; part 0 takes the edges. A workgroup goes through its part in
// batches of HELD vectors a thread. An element is always handled by the same thread, so reading it
// and overwriting it need no barrier.
//
// The including kernel declares the push constants `p`, whose `row` is a RowProblem.
#include "logits.glsl"

const uint BATCH_VECTORS = THREADS * HELD;

struct Walk {
  Address from;
  Address to;
  uint head;  // elements before the first vector
  uint vectors;
  uint edges;
};

// The first vector is aligned in `to`, to `alignment` bytes.
Walk walk_of(Address from, Address to, uint alignment) {
  uint head = min((-uint(to) & (alignment - 1)) / ITEM_BYTES, p.row.classes);
  uint vectors = (p.row.classes - head) / VECTOR_ITEMS;
  return Walk(from, to, head, vectors, p.row.classes - vectors * VECTOR_ITEMS);
}

uint part_begin(Walk walk, uint part) {
  return min(part * p.row.part_vectors, walk.vectors);
}

uint vector_class(Walk walk, uint vector) {
  return walk.head + vector * VECTOR_ITEMS;
}

uint edge_class(Walk walk, uint edge) {
  return edge < walk.head ? edge : edge + walk.vectors * VECTOR_ITEMS;
}

// Whether this thread of `part` handles class c.
bool handles(Walk walk, uint part, uint c) {
  if (c >= p.row.classes) return false;
  uint vector = (c - walk.head) / VECTOR_ITEMS;
  if (c < walk.head) return part == 0 && THREAD == c % THREADS;
  if (vector >= walk.vectors) {
    return part == 0 && THREAD == (c - walk.vectors * VECTOR_ITEMS) % THREADS;
  }
  uint offset = vector - part_begin(walk, part);
  return offset < p.row.part_vectors && THREAD == offset % THREADS;
}

uvec4 held[HELD];

void load_batch(Walk walk, uint first, uint end, bool aligned) {
  Address start = at(walk.from, vector_class(walk, first + THREAD), ITEM_BYTES);
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    if (first + THREAD + i * THREADS >= end) continue;
    Address address = start + i * THREADS * 16;
    held[i] = aligned ? Vector(address).value : load_unaligned(address, 16);
  }
}

float class_weight(uint c) {
  return WEIGHT_TYPE == ABSENT ? 1 : load_float(WEIGHT_TYPE, p.row.weight, c);
}

vec4 quad_weights(uint c) {
  if (!SMOOTHED) return vec4(1);
  return vec4(class_weight(c), class_weight(c + 1), class_weight(c + 2), class_weight(c + 3));
}

// See State.
struct Factors {
  float top;
  float softmax;
  float hit;
  float spread;
};

vec4 gradient(vec4 logits, vec4 weights, Factors f, bool is_target) {
  vec4 slope;
  vec4 below = rounded_difference(capped(scaled(logits), slope), f.top);
  vec4 g = exp2(below * LOG2_E) * f.softmax;
  if (is_target) g -= f.hit;
  if (SMOOTHED) g -= weights * f.spread;
  if (CAPPED) g *= slope;
  return SCALED ? g * p.row.logit_scale : g;
}

// The target's own gradient goes in afterwards, from the thread that handles its class.
void store_batch_gradient(Walk walk, uint first, uint end, Factors f, bool only_rescale) {
  [[unroll]] for (uint i = 0; i < HELD; ++i) {
    uint vector = first + THREAD + i * THREADS;
    if (vector >= end) continue;
    uint c = vector_class(walk, vector);
    uvec4 result = uvec4(0);
    [[unroll]] for (uint q = 0; q < VECTOR_QUADS; ++q) {
      vec4 x = get_quad(held[i], q);
      set_moderate_quad(
          result, q, only_rescale ? x * f.softmax : gradient(x, quad_weights(c + 4 * q), f, false));
    }
    Vector(at(walk.to, c, ITEM_BYTES)).value = result;
  }
}

void store_one_gradient(Walk walk, uint c, float logit, Factors f, bool is_target) {
  store_float(walk.to, c, gradient(vec4(logit), vec4(class_weight(c)), f, is_target).x);
}

// The loss and the gradient of a row whose target is negative.
float invalid_result(int target) {
  return target == IGNORED ? 0 : FLOAT_NAN;
}

// Some valid class stands in for a target on another rank, as load_optional explains.
uint loadable(int target) {
  return target == ON_ANOTHER_RANK ? 0 : target;
}

void fill_part(Walk walk, uint part, float x) {
  uvec4 vector = uvec4(0);
  [[unroll]] for (uint q = 0; q < VECTOR_QUADS; ++q)
    set_quad(vector, q, vec4(x));
  uint end = part_begin(walk, part + 1);
  for (uint v = part_begin(walk, part) + THREAD; v < end; v += THREADS) {
    Vector(at(walk.to, vector_class(walk, v), ITEM_BYTES)).value = vector;
  }
  if (part != 0) return;
  for (uint e = THREAD; e < walk.edges; e += THREADS) store_float(walk.to, edge_class(walk, e), x);
}
