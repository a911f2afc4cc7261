// grid_sample: y[batch, channel, point] is x[batch, channel] interpolated at grid[batch, point].
//
// A thread takes four channels of one point. For the gradients it takes all of them, and leaves the
// grid's gradient, and each corner's row of x and weight, with which the host adds up x's in a
// fixed order. Axes are innermost first, as in the grid, and strides are in elements.
#include "../common/groups.h"

BEGIN_FAMILY(grid_sample);

const uint ZEROS = 0;
const uint BORDER = 1;
const uint REFLECTION = 2;

BEGIN_CONSTANTS;
CONSTANT(3, uint, AXES, 2);
CONSTANT(4, uint, TAPS, 2);  // along an axis: 1 is nearest, 2 linear and 4 cubic
CONSTANT(5, uint, PADDING, ZEROS);
CONSTANT(6, bool, ALIGNS_CORNERS, false);
CONSTANT(7, bool, BACKWARD, false);
END_CONSTANTS;

// All but x are contiguous.
struct Parameters {
  Address x;
  Address grid;
  Address y;  // or its gradient
  Address of_grid;
  Address rows;     // int64 [corner, batch, point]. One past the last if the corner is outside
  Address weights;  // float32, likewise
  Groups groups;
  uint sizes[3];
  uint strides[3];
  uint batch_stride;
  uint channel_stride;
  uint batches;
  uint channels;
  uint points;
  uint threads;
};
SHADER(grid_sample, Parameters);

END_FAMILY;

#ifndef __cplusplus
#include "../common/floats.glsl"

PUSH_CONSTANTS(Parameters);

const uint CORNERS = TAPS * TAPS * (AXES == 3 ? TAPS : 1);

// For each axis and tap. An index is -1 outside, and a slope is the weight's along the grid.
ivec4 indices[3];
vec4 weights[3];
vec4 slopes[3];

// A coordinate and its slope, brought into the image. NaN becomes 0.
vec2 padded(vec2 x, float size) {
  if (PADDING == ZEROS) return x;
  if (PADDING == REFLECTION) {
    float low = ALIGNS_CORNERS ? 0 : -0.5;
    float span = ALIGNS_CORNERS ? size - 1 : size;
    x.x -= low;
    if (x.x < 0) x = -x;
    float within = x.x - floor(x.x / (2 * span)) * (2 * span);
    x = within < span ? vec2(within + low, x.y) : vec2(2 * span - within + low, -x.y);
  }
  return x.x >= size - 1 ? vec2(size - 1, 0) : x.x > 0 ? x : vec2(0);
}

// Keys' cubic with a = -3/4, and its slope.
vec2 near_cubic(float x) {
  return vec2((1.25 * x - 2.25) * x * x + 1, (3.75 * x - 4.5) * x);
}

vec2 far_cubic(float x) {
  return vec2(((3.75 - 0.75 * x) * x - 6) * x + 3, (7.5 - 2.25 * x) * x - 6);
}

void find_taps(uint axis, float given) {
  float size = float(p.sizes[axis]);
  float scale = 0.5 * (ALIGNS_CORNERS ? size - 1 : size);
  precise float unnormalized = (given + 1) * scale - (ALIGNS_CORNERS ? 0 : 0.5);
  vec2 x = vec2(unnormalized, scale);
  if (TAPS != 4) x = padded(x, size);
  float first = TAPS == 1 ? roundEven(x.x) : floor(x.x);
  precise float t = x.x - first;
  if (TAPS == 4) {
    mat4x2 cubics = mat4x2(far_cubic(t + 1), near_cubic(t), near_cubic(1 - t), far_cubic(2 - t));
    weights[axis] = transpose(cubics)[0];
    slopes[axis] = transpose(cubics)[1] * vec4(1, 1, -1, -1) * x.y;
  } else {
    weights[axis] = vec4(TAPS == 1 ? 1 : 1 - t, t, 0, 0);
    slopes[axis] = vec4(TAPS == 1 ? 0 : -x.y, x.y, 0, 0);
  }
  FOR(tap, TAPS) {
    float index = TAPS == 4 ? padded(vec2(first - 1 + tap, 0), size).x : first + tap;
    indices[axis][tap] = index >= 0 && index < size ? int(index) : -1;
  }
}

struct Corner {
  bool is_inside;
  uint offset;
  uint place;
  float weight;
  vec3 slopes;
};

Corner corner_at(uint number) {
  Corner corner = Corner(true, 0, 0, 1, vec3(1));
  uint places = 1;
  FOR(axis, AXES) {
    uint tap = number % TAPS;
    number /= TAPS;
    corner.is_inside = corner.is_inside && indices[axis][tap] >= 0;
    uint index = uint(max(indices[axis][tap], 0));
    corner.offset += index * p.strides[axis];
    corner.place += index * places;
    places *= p.sizes[axis];
    corner.weight *= weights[axis][tap];
    FOR(other, AXES) corner.slopes[other] *= other == axis ? slopes[axis][tap] : weights[axis][tap];
  }
  return corner;
}

float value_at(Corner corner, uint batch, uint channel) {
  float x =
      load_float(TYPE, p.x, batch * p.batch_stride + channel * p.channel_stride + corner.offset);
  return corner.is_inside ? x : 0;
}

void sample_channels(uint batch, uint first, uint point) {
  vec4 sums = vec4(0);
  FOR(number, CORNERS) {
    Corner corner = corner_at(number);
    FOR(i, 4) sums[i] += corner.weight * value_at(corner, batch, min(first + i, p.channels - 1));
  }
  FOR(i, 4) {
    if (first + i < p.channels)
      store_float(p.y, (batch * p.channels + first + i) * p.points + point, sums[i]);
  }
}

void differentiate(uint batch, uint point) {
  uint own = batch * p.points + point;
  uint places = p.sizes[0] * p.sizes[1] * p.sizes[2];
  vec3 of_grid = vec3(0);
  [[dont_unroll]] for (uint number = 0; number < CORNERS; ++number) {
    Corner corner = corner_at(number);
    float sum = 0;
    for (uint channel = 0; channel < (TAPS == 1 ? 0 : p.channels); ++channel) {
      sum += value_at(corner, batch, channel) *
             load_float(TYPE, p.y, (batch * p.channels + channel) * p.points + point);
    }
    of_grid += sum * corner.slopes;
    uint row = corner.is_inside ? batch * places + corner.place : p.batches * places;
    Long(at(p.rows, number * p.threads + own, 8)).value = int64_t(row);
    Float(at(p.weights, number * p.threads + own, 4)).value = corner.weight;
  }
  FOR(axis, AXES) store_float(p.of_grid, own * AXES + axis, of_grid[axis]);
}

void main() {
  uint thread = (p.groups.first + group_index()) * THREADS + gl_LocalInvocationIndex;
  if (group_index() >= p.groups.count || thread >= p.threads) return;
  uint quads = BACKWARD ? 1 : ceil_div(p.channels, 4);
  uint point = thread % p.points;
  uint batch = thread / p.points / quads;
  FOR(axis, AXES)
  find_taps(axis, load_float(TYPE, p.grid, (batch * p.points + point) * AXES + axis));
  if (BACKWARD) {
    differentiate(batch, point);
  } else {
    sample_channels(batch, thread / p.points % quads * 4, point);
  }
}
#endif
