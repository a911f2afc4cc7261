// int4_linear for a few rows of x, with the weight dequantized in registers.
//
// In each step a thread takes STEP_WORDS words of each of its FEATURES rows of the weight. The
// LANES threads of those rows add up at the end. Workgroups that read the same weights are
// neighbours.
#include "parameters.h"
#include "codes.glsl"

PUSH_CONSTANTS(LinearParameters);

const uint SUMS = ROWS * FEATURES;
const uint TEAMS = THREADS / LANES;

shared float partial[SUMS * THREADS];
float sums[SUMS];

// Rows past either end repeat the last one, so that no load waits behind a branch.
void multiply(uint first_row, uint first_feature, uint first_word) {
  uvec4 codes[FEATURES];
  float scales[FEATURES];
  uint group = first_word / p.weight.group_words;
  [[unroll]] for (uint i = 0; i < FEATURES; ++i) {
    uint feature = min(first_feature + i, p.weight.rows - 1);
    codes[i] = load_unit(word_address(p.weight, feature, first_word), 4 * STEP_WORDS);
    scales[i] = load_scale(p.weight, feature, group);
  }
  [[unroll]] for (uint word = 0; word < STEP_WORDS; ++word) {
    mat2x4 weights[FEATURES];
    [[unroll]] for (uint i = 0; i < FEATURES; ++i) {
      weights[i] = mat2x4(levels_of(codes_in(codes[i][word], 0), scales[i]),
                          levels_of(codes_in(codes[i][word], 1), scales[i]));
    }
    [[unroll]] for (uint row = 0; row < ROWS; ++row) {
      Address from = row_address(p.x, min(first_row + row, p.rows - 1));
      mat2x4 x = load_word_of_floats(from, first_word + word, p.weight.columns);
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
  uint thread = gl_LocalInvocationIndex;
  uint lane = thread % LANES;
  first_feature += thread / LANES * FEATURES;

  [[unroll]] for (uint i = 0; i < SUMS; ++i)
    sums[i] = 0;
  for (uint word = lane * STEP_WORDS; word < row_words(p.weight); word += LANES * STEP_WORDS)
    multiply(first_row, first_feature, word);

  [[unroll]] for (uint i = 0; i < SUMS; ++i)
    partial[i * THREADS + thread] = sums[i];
  for (uint distance = LANES / 2; distance > 0; distance /= 2) {
    barrier();
    for (uint i = thread; lane < distance && i < SUMS * THREADS; i += THREADS)
      partial[i] += partial[i + distance];
  }
  barrier();
  for (uint i = lane; i < SUMS; i += LANES) {
    uint row = first_row + i / FEATURES;
    uint feature = first_feature + i % FEATURES;
    if (row >= p.rows || feature >= p.weight.rows) continue;
    float sum = partial[i * THREADS + thread - lane];
    if (BIAS_TYPE != ABSENT) sum += load_float(BIAS_TYPE, p.bias, feature);
    store_float(at(p.result, row, p.result_stride * ITEM_BYTES), feature, sum);
  }
}
