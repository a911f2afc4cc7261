// What attention_tiles_khr.comp does more if it is SCALED. See scaling.glsl.
//
// Each row of an operand has a unit, from attention_scale.comp. Scores and slopes are multiplied by
// those of both sides. Weights are multiplied by those of the rows that they weigh, and then by a
// factor for each own row. That falls, with the row's sums, whenever a weight would overflow.

#ifndef SCALES
// Not a constant: with this code in it, even unused, NVIDIA's driver 580 miscompiles the variant
// that converts matrices.
#define UNSCALE(products, operand)
#define SCALE(weights, operand)
void start_scaling() {}
void fetch_unit(uint operand, uint other_first) {}
void stage_unit(uint operand) {}
void forget_range(uint operand, uint row) {}
vec4 unscaled_result(vec4 sums, uint operand, uint row) {
  return sums;
}
#else
// For each operand.
shared float own_units[2 * TILE];
shared float other_units[2 * STEP];
shared uint weight_ranges[2 * TILE];
shared float weight_factors[2 * TILE];

float fetched_units[2];

// Weights may grow by eight times before a factor falls again.
const uint WEIGHT_TOP = 12;

void forget_range(uint operand, uint row) {
  weight_ranges[operand * TILE + row] = 0;
  weight_factors[operand * TILE + row] = factor_for(0, WEIGHT_TOP);
}

// A barrier must follow.
void start_scaling() {
  uint row = gl_LocalInvocationIndex;
  if (row >= TILE) return;
  FOR(operand, 2) forget_range(operand, row);
  FOR(operand, BACKWARD ? 2 : 1)
  own_units[operand * TILE + row] = unit_of(true, operand, own_first + row);
}

void fetch_unit(uint operand, uint other_first) {
  fetched_units[operand] = unit_of(false, operand, other_first + gl_LocalInvocationIndex % STEP);
}

void stage_unit(uint operand) {
  if (gl_LocalInvocationIndex < STEP)
    other_units[operand * STEP + gl_LocalInvocationIndex] = fetched_units[operand];
}

vec4 unscaled_result(vec4 sums, uint operand, uint row) {
  return sums * inverse_of_power(weight_factors[operand * TILE + row]);
}

#define UNSCALE(products, operand)                                                   \
  Sums of_rows, of_columns;                                                          \
  LOAD_FOR_ROWS(of_rows, own_units, operand* TILE + first_row);                      \
  FOR(j, ACROSS) {                                                                   \
    LOAD_FOR_COLUMNS(of_columns, other_units, operand * STEP + block + j * SHAPE_N); \
    FOR_ELEMENTS(e) {                                                                \
      precise float halfway = products[j][e] * of_rows[e];                           \
      products[j][e] = halfway * of_columns[e];                                      \
    }                                                                                \
  }

#define SCALE(weights, operand)                                                          \
  Sums factors, of_columns;                                                              \
  LOAD_FOR_ROWS(factors, weight_factors, operand* TILE + first_row);                     \
  float top = 0;                                                                         \
  FOR(j, ACROSS) {                                                                       \
    LOAD_FOR_COLUMNS(of_columns, other_units, operand * STEP + block + j * SHAPE_N);     \
    FOR_ELEMENTS(e) {                                                                    \
      precise float weight = weights[j][e] * of_columns[e];                              \
      weights[j][e] = weight;                                                            \
      float size = abs(weight * factors[e]);                                             \
      top = size > top ? size : top;                                                     \
    }                                                                                    \
  }                                                                                      \
  [[dont_flatten]] if (subgroupBallot(top >= 32768) != uvec4(0)) {                       \
    find_places();                                                                       \
    FOR_ELEMENTS(e) {                                                                    \
      uint range = 0;                                                                    \
      FOR(j, ACROSS) range = max(range, range_of(weights[j][e]));                        \
      atomicMax(weight_ranges[operand * TILE + tile_row(e)], range);                     \
    }                                                                                    \
    subgroup_barrier();                                                                  \
    FOR_ELEMENTS(e) {                                                                    \
      float lower = factor_for(weight_ranges[operand * TILE + tile_row(e)], WEIGHT_TOP); \
      float ratio = lower * inverse_of_power(factors[e]);                                \
      FOR(j, WIDTH) results[operand * WIDTH + j][e] *= ratio;                            \
      weight_factors[operand * TILE + tile_row(e)] = factors[e] = lower;                 \
    }                                                                                    \
    subgroup_barrier();                                                                  \
  }                                                                                      \
  FOR(j, ACROSS) FOR_ELEMENTS(e) weights[j][e] *= factors[e];
#endif
