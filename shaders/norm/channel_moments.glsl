// What the kernels of batch norm and group norm share. See channels.h.
#include "../common/values.glsl"

bool has(uint option) {
  return (p.problem.options & option) != 0;
}

uint count_pieces() {
  return ceil_div(p.problem.places, p.problem.piece_places);
}

uint places_of(uint piece) {
  return min(p.problem.piece_places, p.problem.places - piece * p.problem.piece_places);
}

// An absent one has some valid address.
float parameter_of(uint option, Address address, uint channel, float otherwise) {
  float value = load_float(p.problem.weight_type, address, has(option) ? channel : 0);
  return has(option) ? value : otherwise;
}

// Each is two sums and a count. Squares merge by Chan's formula, which does not cancel.
vec3 merged(vec3 a, vec3 b) {
  if (BACKWARD) return a + b;
  if (a.z == 0 || b.z == 0) return a.z == 0 ? b : a;
  float share = b.z / (a.z + b.z);
  float gap = b.x - a.x;
  return vec3(a.x + gap * share, a.y + b.y + gap * gap * a.z * share, a.z + b.z);
}

shared vec4 staged[THREADS];

// The first of the sharers, which lie `apart` threads from each other, gets what they all have.
vec3 merged_over(uint sharer, uint sharers, uint apart, vec3 own) {
  for (uint others = sharers / 2; others > 0; others /= 2) {
    staged[gl_LocalInvocationIndex] = own.xyzz;
    barrier();
    if (sharer < others) own = merged(own, staged[gl_LocalInvocationIndex + others * apart].xyz);
    barrier();
  }
  return own;
}
