// Partial gradients of a norm's weight and bias: result[part, 0 or 1, column], in float32. A thread
// sums one column over the `lanes` rows of its part.
#include "parameters.h"
#include "../common/floats.glsl"

PUSH_CONSTANTS(Parameters);

void main() {
  uint groups = ceil_div(p.width, THREADS);
  uint part = group_index() / groups;
  uint column = (group_index() - part * groups) * THREADS + gl_LocalInvocationIndex;
  uint first = part * p.lanes;
  if (column >= p.width || first >= p.rows) return;
  uint end = min(first + p.lanes, p.rows);
  uint64_t row_bytes = uint64_t(p.width) * (INPUT == FLOAT32 ? 4 : 2);

  vec2 sums = vec2(0);
  for (; first < end; first += 4) {
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      uint row = min(first + i, end - 1);
      float x = load_float(INPUT, p.values + row * row_bytes, column);
      float g = load_float(INPUT, p.gradient + row * row_bytes, column);
      if (OP == LAYER_NORM) x -= Float(at(p.means, row, 4)).value;
      x *= Float(at(p.scales, row, 4)).value;
      sums += first + i < end ? vec2(g * x, g) : vec2(0);
    }
  }
  Address line = p.result + uint64_t(2 * part) * p.width * 4;
  Float(at(line, column, 4)).value = sums.x;
  Float(at(line, p.width + column, 4)).value = sums.y;
}
