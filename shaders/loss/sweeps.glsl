// For kernels in which one workgroup goes over a row of LogitRows several times. Their time is
// small beside that of the product that wrote the logits. A quad always goes to the same thread, so
// reading it and overwriting it need no barrier.
#include "logits.glsl"
#include "reduce.glsl"

#define FOR_OWN_QUADS(quad) \
  for (uint quad = THREAD; quad < ceil_div(p.row.classes, 4); quad += THREADS)

uvec4 classes_of(uint quad) {
  return 4 * quad + uvec4(0, 1, 2, 3);
}

bvec4 are_classes(uint quad) {
  return lessThan(classes_of(quad), uvec4(p.row.classes));
}

// Scaled, and -inf in the padding.
vec4 load_logits(uint type, Address row, uint quad) {
  uint bytes = type == FLOAT32 ? 16 : 8;
  vec4 x = scaled(get_quad(type, load_unit(at(row, quad, bytes), bytes), 0));
  return mix(vec4(-FLOAT_INFINITY), x, are_classes(quad));
}

void store_gradient(Address row, uint quad, vec4 gradient) {
  store_quad(row, quad, 0, gradient);
}

uint largest_key(vec4 x) {
  return max(max(order_key(x.x), order_key(x.y)), max(order_key(x.z), order_key(x.w)));
}

float value_of_key(uint key) {
  return uintBitsToFloat(key >= 0x80000000u ? key - 0x80000000u : 0x80000000u - key | 0x80000000u);
}

// A probability of 0 cancels an infinite logarithm.
vec4 weighted(vec4 probabilities, vec4 values) {
  return mix(probabilities * values, vec4(0), equal(probabilities, vec4(0)));
}

shared uvec4 subgroup_results[MAX_SUBGROUPS];

void share(uvec4 result) {
  barrier();
  if (subgroupElect()) subgroup_results[gl_SubgroupID] = result;
  barrier();
}

uvec4 row_max(uvec4 x) {
  share(subgroupMax(x));
  uint lanes = lane_count();
  for (uint i = lane_rank(); i < gl_NumSubgroups; i += lanes) x = max(x, subgroup_results[i]);
  return subgroupMax(x);
}

vec4 row_sum(vec4 x) {
  share(floatBitsToUint(subgroupAdd(x)));
  x = vec4(0);
  uint lanes = lane_count();
  for (uint i = lane_rank(); i < gl_NumSubgroups; i += lanes)
    x += uintBitsToFloat(subgroup_results[i]);
  return subgroupAdd(x);
}
