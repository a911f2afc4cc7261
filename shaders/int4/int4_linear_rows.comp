// int4_linear for a few rows of x, with the weight dequantized in registers.
//
// In each step a thread takes STEP_WORDS words of each of its FEATURES rows of the weight. The
// LANES threads of those rows add up at the end. Workgroups that read the same weights are
// neighbours.
#include "parameters.h"
#include "../formats/int4.glsl"

PUSH_CONSTANTS(LinearParameters);

const uint SUMS = ROWS * FEATURES;
const uint TEAMS = THREADS / LANES;
const uint TEAM_PARTS = LANES / SHUFFLED;
const uint PARTS = THREADS / SHUFFLED;

shared float partial[SUMS * PARTS];
float sums[SUMS];
Address x_rows[ROWS];

// Rows past either end repeat the last one, so that no load waits behind a branch.
void multiply(uint first_feature, uint first_word) {
  uvec4 codes[FEATURES];
  float scales[FEATURES];
  uint one = min(p.rows, 1);
  uint group = first_word / GROUP_WORDS;
  [[unroll]] for (uint i = 0; i < FEATURES; ++i) {
    uint feature = min(first_feature + i, p.weight.rows - 1);
    codes[i] = load_unit(word_address(p.weight, feature, first_word), 4 * STEP_WORDS);
    scales[i] = load_scale(p.weight, feature, group);
  }
  [[unroll]] for (uint word = 0; word < STEP_WORDS; ++word) {
    mat2x4 weights[FEATURES];
    [[unroll]] for (uint i = 0; i < FEATURES; ++i) {
      weights[i] = mat2x4(levels_of(codes_in(codes[i][word], 0, one), scales[i]),
                          levels_of(codes_in(codes[i][word], 1, one), scales[i]));
    }
    [[unroll]] for (uint row = 0; row < ROWS; ++row) {
      mat2x4 x = load_word_of_floats(x_rows[row], first_word + word, p.weight.columns);
      [[unroll]] for (uint i = 0; i < FEATURES; ++i) {
        [[unroll]] for (uint k = 0; k < WORD_CODES; ++k) {
          sums[row * FEATURES + i] =
              fma(x[k / 4][k % 4], weights[i][k / 4][k % 4], sums[row * FEATURES + i]);
        }
      }
    }
  }
}

void main() {
  uint row_tiles = ceil_div(p.rows, ROWS);
  uint first_row = group_index() % row_tiles * ROWS;
  uint first_feature = group_index() / row_tiles * TEAMS * FEATURES;
  if (first_feature >= p.weight.rows) return;
  uint thread = THREAD_INDEX(SHUFFLED > 1);
  uint lane = thread % LANES;
  first_feature += thread / LANES * FEATURES;

  [[unroll]] for (uint i = 0; i < SUMS; ++i)
    sums[i] = 0;
  [[unroll]] for (uint row = 0; row < ROWS; ++row)
    x_rows[row] = row_address(p.x, min(first_row + row, p.rows - 1));
  for (uint word = lane * STEP_WORDS; word < row_words(p.weight); word += LANES * STEP_WORDS)
    multiply(first_feature, word);

  [[unroll]] for (uint i = 0; i < SUMS; ++i) {
    [[unroll]] for (uint step = 1; step < SHUFFLED; step *= 2)
      sums[i] += subgroupShuffleXor(sums[i], step);
    if (thread % SHUFFLED == 0) partial[i * PARTS + thread / SHUFFLED] = sums[i];
  }
  barrier();
  for (uint i = lane; i < SUMS; i += LANES) {
    uint row = first_row + i / FEATURES;
    uint feature = first_feature + i % FEATURES;
    if (row >= p.rows || feature >= p.weight.rows) continue;
    float sum = 0;
    for (uint part = 0; part < TEAM_PARTS; ++part)
      sum += partial[i * PARTS + thread / LANES * TEAM_PARTS + part];
    if (BIAS_TYPE != ABSENT) sum += load_float(BIAS_TYPE, p.bias, feature);
    store_float(at(p.result, row, p.result_stride * ITEM_BYTES), feature, sum);
  }
}
