// The push constants that the loss kernels share. Mirrors `RowProblem` in
// csrc/ops/loss/kernels.cpp.
#include "state.glsl"
#include "../common/floats.glsl"
#include "../common/rows.glsl"

struct RowProblem {
  Rows logits;
  Address state;
  Address weight;
  uint rows;
  uint classes;
  uint parts;
  uint part_vectors;
  float softcap;
  float logit_scale;
};

struct LossProblem {
  Address losses;
  Address stats;        // ARGMAX: each row's lse and prediction
  Address denominator;  // of the mean, or 0
  float smoothing;
  float z_loss;
  float grad_scale;  // 0 for none
  uint padding;
};
