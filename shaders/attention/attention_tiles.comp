// Attention and its gradients without cooperative matrices, summed in float32. See tiles.glsl.
//
// Every product is made of panels, STEP columns wide, which pass through two arrays of shared
// memory. A team of LANES = STEP / 4 threads shares ROWS rows. Of each row, a thread has one quad
// of every panel of the results, and four scores that lie LANES apart.
#include "tiles.glsl"

const uint TEAMS = THREADS / LANES;
const uint LINE = LANES + 1;  // the padding spreads a column over the banks
const uint PANELS = SLICE / STEP;

// Places in `sums`.
const uint SCORES = 0;
const uint SLOPES = ROWS;  // dO V', and then dS
const uint RESULTS = 2 * ROWS;
const uint RESULT_QUADS = (OWNS_KEYS ? 2 : 1) * PANELS * ROWS;

shared vec4 left[TILE * LINE];
shared vec4 right[STEP * LINE];

uint team;
uint lane;
Lines own[2];
// No longer than it must be: Mesa keeps an array of over 256 bytes in memory on Apple GPUs.
vec4 sums[RESULTS + RESULT_QUADS];
uvec4 fetched[STEP / TEAMS];
float references[ROWS];
float weight_sums[ROWS];

uint tile_row(uint r) {
  return team + r * TEAMS;
}

uint result_place(uint operand, uint panel) {
  return RESULTS + ((OWNS_KEYS ? operand : 0) * PANELS + panel) * ROWS;
}

// Neighbouring threads move neighbouring quads, a line for each LANES of them.
uint moved_line(uint i) {
  return gl_LocalInvocationIndex / LANES + i * TEAMS;
}

uvec4 fetch_quad(uint type, Lines lines, uint first_row, uint i, uint column, uint operand) {
  return load_items(type, lines, first_row + moved_line(i),
                    column + gl_LocalInvocationIndex % LANES * 4, 4, dim_of(operand));
}

void fetch_right(uint operand, uint other_first, uint column) {
  [[unroll]] for (uint i = 0; i < STEP / TEAMS; ++i)
    fetched[i] = fetch_quad(KEY_TYPE, other[operand], other_first, i, column, operand);
}

void stage_right() {
  [[unroll]] for (uint i = 0; i < STEP / TEAMS; ++i)
    right[moved_line(i) * LINE + gl_LocalInvocationIndex % LANES] =
        get_quad(KEY_TYPE, fetched[i], 0);
}

// Adds left times right, or times its transpose, to ROWS of the sums.
void multiply(uint place, bool transposed) {
  [[dont_unroll]] for (uint first = 0; first < LANES; first += UNROLLED_QUADS) {
    [[unroll]] for (uint i = 0; i < UNROLLED_QUADS; ++i) {
      uint quad = first + i;
      mat4 b;
      [[unroll]] for (uint c = 0; c < 4; ++c)
        b[c] = right[c * LANES * LINE + (transposed ? lane * LINE + quad : quad * LINE + lane)];
      if (transposed) b = transpose(b);
      [[unroll]] for (uint r = 0; r < ROWS; ++r) {
        vec4 a = left[tile_row(r) * LINE + quad];
        [[unroll]] for (uint c = 0; c < 4; ++c)
          sums[place + r] = fma(vec4(a[c]), b[c], sums[place + r]);
      }
    }
  }
}

// The products of own and other rows. The last ones of a step also share its queries' values.
void multiply_rows(uint place, uint operand, uint other_first) {
  [[unroll]] for (uint r = 0; r < ROWS; ++r)
    sums[place + r] = vec4(0);
  [[dont_unroll]] for (uint column = 0; column < dim_of(operand); column += STEP) {
    bool shares = place == SCORES && column == 0;
    uvec4 own_quads[ROWS];
    [[unroll]] for (uint i = 0; i < ROWS; ++i)
      own_quads[i] = fetch_quad(TYPE, own[operand], own_first, i, column, operand);
    fetch_right(operand, other_first, column);
    vec3 statistics = OWNS_KEYS && place == SCORES ? fetch_statistics(other_first) : vec3(0);
    barrier();
    [[unroll]] for (uint i = 0; i < ROWS; ++i)
      left[moved_line(i) * LINE + gl_LocalInvocationIndex % LANES] = get_quad(own_quads[i], 0);
    stage_right();
    if (OWNS_KEYS && shares) share_statistics(statistics);
    if (DROPOUT && shares) draw_kept_bits(other_first);
    barrier();
    multiply(place, true);
  }
}

void score(uint other_first) {
  multiply_rows(SCORES, 0, other_first);
  [[unroll]] for (uint i = 0; i < 4 * ROWS; ++i)
    sums[SCORES + i / 4][i % 4] = score_of(sums[SCORES + i / 4][i % 4]);
  [[dont_flatten]] if (!is_clear(own_first + uvec2(0, TILE - 1),
                                 other_first + uvec2(0, STEP - 1))) {
    [[unroll]] for (uint i = 0; i < 4 * ROWS; ++i) {
      sums[SCORES + i / 4][i % 4] =
          as_seen(sums[SCORES + i / 4][i % 4], own_first + tile_row(i / 4),
                  other_first + lane + i % 4 * LANES);
    }
  }
}

void add_to_panel(uint place, uint operand, uint other_first, uint panel, bool staged) {
  if (panel > 0) {
    fetch_right(operand, other_first, first_column + panel * STEP);
    barrier();
  }
  if (!staged) stage_right();
  barrier();
  multiply(place, false);
}

// Adds the weights at `place` times an operand of the other side to its result. With `staged`,
// `right` holds that operand already, and otherwise its first panel must have been fetched. No
// thread may still be reading either array.
void accumulate(uint place, uint operand, uint other_first, bool staged) {
  [[unroll]] for (uint r = 0; r < ROWS; ++r)
    left[tile_row(r) * LINE + lane] = sums[place + r];
  if (PANELS <= 2) {
    [[unroll]] for (uint panel = 0; panel < PANELS; ++panel)
      add_to_panel(result_place(operand, panel), operand, other_first, panel, staged);
    return;
  }
  // Compilers do not unroll a longer loop, and sums that its counter chose would live in memory. So
  // the panels take turns in the first place.
  uint first = result_place(operand, 0);
  [[dont_unroll]] for (uint panel = 0; panel < PANELS; ++panel) {
    add_to_panel(first, operand, other_first, panel, false);
    [[unroll]] for (uint r = 0; r < ROWS; ++r) {
      vec4 done = sums[first + r];
      [[unroll]] for (uint i = 1; i < PANELS; ++i)
        sums[first + (i - 1) * ROWS + r] = sums[first + i * ROWS + r];
      sums[first + (PANELS - 1) * ROWS + r] = done;
    }
  }
}

void step_forward(uint other_first) {
  score(other_first);
  fetch_right(1, other_first, first_column);
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    float top = max_of(sums[SCORES + r]);
    if (top > references[r]) atomicMax(maxima[tile_row(r)], ordered(top));
  }
  barrier();
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    float top = maximum_of(tile_row(r));
    float factor = weight_of(references[r], top);
    references[r] = top;
    weight_sums[r] *= factor;
    [[unroll]] for (uint panel = 0; panel < PANELS; ++panel)
      sums[result_place(1, panel) + r] *= factor;
    [[unroll]] for (uint c = 0; c < 4; ++c) {
      float weight = weight_of(sums[SCORES + r][c], top);
      weight_sums[r] += weight;
      sums[SCORES + r][c] = is_kept(tile_row(r), lane + c * LANES) ? weight : 0;
    }
  }
  accumulate(SCORES, 1, other_first, false);
}

void step_backward(uint other_first) {
  multiply_rows(SLOPES, 1, other_first);
  score(other_first);
  [[unroll]] for (uint i = 0; i < 4 * ROWS; ++i) {
    uint row = tile_row(i / 4);
    uint column = lane + i % 4 * LANES;
    uint query = OWNS_KEYS ? column : row;
    float weight = weight_of(sums[SCORES + i / 4][i % 4], log_sums[query]);
    if (SUMS_WEIGHTS) weight_sums[i / 4] += weight;
    if (MASKED && OWNS_KEYS) weight *= normalizers[query];
    bool kept = is_kept(row, column);
    float gradient = score_gradient(weight, sums[SLOPES + i / 4][i % 4], deltas[query], kept);
    if (MASK_GRADIENT) store_mask_gradient(own_first + row, other_first + column, gradient);
    sums[SLOPES + i / 4][i % 4] = gradient;
    sums[SCORES + i / 4][i % 4] = kept ? weight : 0;
  }
  if (DIM > STEP) fetch_right(0, other_first, first_column);
  barrier();
  accumulate(SLOPES, 0, other_first, DIM == STEP);
  if (OWNS_KEYS) {
    fetch_right(1, other_first, first_column);
    barrier();
    accumulate(SCORES, 1, other_first, false);
  }
}

void finish_rows() {
  barrier();
  [[unroll]] for (uint r = 0; SUMS_WEIGHTS && r < ROWS; ++r)
    left[tile_row(r) * LINE + lane].x = weight_sums[r];
  barrier();
  uint row = gl_LocalInvocationIndex;
  if (row < TILE) {
    float sum = SUMS_WEIGHTS ? 0.0 : 1.0;
    for (uint i = 0; SUMS_WEIGHTS && i < LANES; ++i) sum += left[row * LINE + i].x;
    finish_row(row, sum);
  }
  barrier();
}

void store_result(uint operand) {
  Lines lines = own_lines(p.problem.results[operand]);
  [[unroll]] for (uint i = 0; i < PANELS * ROWS; ++i) {
    uint row = tile_row(i % ROWS);
    uvec4 bits = uvec4(0);
    set_quad(bits, 0, sums[result_place(operand, 0) + i] * result_factor(operand, row));
    store_items(lines, row, first_column + i / ROWS * STEP + 4 * lane, 4, dim_of(operand), bits);
  }
}

void main() {
  if (!find_tile()) return;
  // Neighbours share the right operand's quads, which NVIDIA's shared memory serves twice as fast.
  team = gl_LocalInvocationIndex / (2 * LANES) * 2 + gl_LocalInvocationIndex % 2;
  lane = gl_LocalInvocationIndex / 2 % LANES;
  own[0] = own_lines(p.problem.own[0]);
  if (BACKWARD) own[1] = own_lines(p.problem.own[1]);
  start_rows();
  [[unroll]] for (uint i = 0; i < RESULT_QUADS; ++i)
    sums[RESULTS + i] = vec4(0);
  [[unroll]] for (uint r = 0; r < ROWS; ++r) {
    references[r] = -FLOAT_MAX;
    weight_sums[r] = 0;
  }
  [[dont_unroll]] for (uint member = 0; member < heads_to_visit(); ++member) {
    visit_head(member);
    [[dont_unroll]] for (uint other_first = seen.x; other_first < seen.y; other_first += STEP) {
      if (BACKWARD) {
        step_backward(other_first);
      } else {
        step_forward(other_first);
      }
    }
  }
  if (!OWNS_KEYS) finish_rows();
  if (has_result(0)) store_result(0);
  if (has_result(1)) store_result(1);
}
