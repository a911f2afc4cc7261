// Copies rows of bfloat16 into float16, each times a power of two, for the SCALED kernel. See
// scaling.glsl. A row's unit is what 1 in its copy stands for. LANES threads take a vector each of
// a row. Grid: [sequence, head, row], in bundles.
#include "parameters.h"
#include "../common/floats.glsl"
#include "../common/scaling.glsl"

PUSH_CONSTANTS(ScaleParameters);

const uint GROUP_ROWS = THREADS / LANES;

shared uint ranges[GROUP_ROWS + 1];

void main() {
  if (group_index() >= p.groups.count) return;
  uint own = gl_LocalInvocationIndex / LANES;
  uint lane = gl_LocalInvocationIndex % LANES;
  uint bundles = ceil_div(p.rows, GROUP_ROWS);
  uint index = p.groups.first + group_index();
  uint plane = index / bundles;
  uint row = (index - plane * bundles) * GROUP_ROWS + own;
  uint sequence = plane / p.heads;
  uint head = plane - sequence * p.heads;
  bool exists = own < GROUP_ROWS && row < p.rows;
  uvec4 bits = Vector(row_of(p.from, sequence, head, exists ? row : 0) + 16 * lane).value;
  if (lane == 0) ranges[own] = 0;
  barrier();
  atomicMax(ranges[own], largest_of(max(range_of(get_quad(bits, 0)), range_of(get_quad(bits, 1)))));
  barrier();
  if (!exists) return;
  float factor = factor_for(ranges[own], 15);
  Vector(row_of(p.to, sequence, head, row) + 16 * lane).value =
      uvec4(as_halves(get_quad(bits, 0) * factor), as_halves(get_quad(bits, 1) * factor));
  if (lane == 0)
    Float(p.units + 4 * (uint64_t(plane) * p.rows + row)).value = inverse_of_power(factor);
}
