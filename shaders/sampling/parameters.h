// The interface of the two kernels that draw a token from each row of logits.
#ifndef GPUOPS_SHADERS_SAMPLING_H
#define GPUOPS_SHADERS_SAMPLING_H
#include "../common/interface.h"

BEGIN_FAMILY(sampling);

const uint BLOCK_QUADS = 32;  // a block of tokens, which is passed over if its best is too low
const uint MOST_BLOCKS = 3072;

BEGIN_CONSTANTS;
CONSTANT(3, bool, PENALIZES, false);
END_CONSTANTS;

// Scores as the keys of order.glsl, with 0 past a row's end.
struct Scores {
  Address keys;   // [row, block, 4 BLOCK_QUADS]
  Address bests;  // [row, block]
  Address seen;   // bool [row, token]
  uint rows;
  uint tokens;
  uint blocks;
  uint unused;
};

struct ScoreParameters {
  Scores scores;
  Rows logits;
  float penalty;
  float temperature;
};
SHADER(sampling_scores, ScoreParameters);

struct DrawParameters {
  Scores scores;
  Address drawn;  // int64
  Address fault;
  uint64_t seed;
  uint64_t offset;
  uint first_row;  // among the call's
  uint top_k;
  float top_p;
  float min_p;
};
SHADER(sampling_draw, DrawParameters);

END_FAMILY;
#endif
