// The interface of the loss kernels.
#include "../common/interface.h"

BEGIN_FAMILY(loss);

BEGIN_CONSTANTS;
CONSTANT(3, uint, HELD, 4);  // vectors in a thread's registers
CONSTANT(4, uint, WEIGHT_TYPE, ABSENT);
CONSTANT(5, bool, SMOOTHED, false);
CONSTANT(6, bool, SCALED, false);
CONSTANT(7, bool, CAPPED, false);
CONSTANT(8, bool, ARGMAX, false);
CONSTANT(9, bool, CHOOSE_SCALE, false);
// cross_entropy.comp. With SHARD these are one rank's classes: `loss.losses` gets a Shard for each
// valid row, and nothing else is written.
CONSTANT(10, bool, GRADIENT, false);
CONSTANT(11, bool, SPLIT, false);  // parts > 1
CONSTANT(12, bool, SHARD, false);
// cross_entropy_backward.comp
CONSTANT(13, bool, RESCALE, false);
CONSTANT(14, bool, ALIGNED, true);  // both rows start at the same offset in a vector
// cross_entropy_targets.comp
CONSTANT(15, uint, INDEX_BYTES, 8);
END_CONSTANTS;

const uint MAX_PARTS = 64;
const uint PER_THREAD = 8;        // values of a reduction
const uint UNSENT = 0xFFFFFFFFu;  // no summary word has this value

// What one row keeps between the kernels of the loss. With x the scaled and capped logit,
//   dLoss/dx[c] = softmax * exp(x[c] - top) - (c == target) * hit - w[c] * spread.
// The maximum stays apart from the sum: one float32 lse is too coarse when logits are large.
IN_MEMORY(4, State) {
  int target;
  float top;
  float softmax;
  float hit;
  float spread;
  float stored_scale;  // the single-pass gradient is stored times this
};
SIZE_OF(State, STATE_BYTES, 24);

const int IGNORED = -1;
const int OUT_OF_RANGE = -2;
const int ON_ANOTHER_RANK = 0x7FFFFFFF;

// The online softmax of some classes.
struct Summary {
  float top;     // the largest x; finite, so that a run of -inf gives no NaN
  float sum;     // of exp(x - top)
  float gap;     // SMOOTHED: the sum of w * (top - x), whose terms cannot cancel
  float weight;  // SMOOTHED: the sum of w
  uint best;     // ARGMAX: the largest order_key
  uint best_class;
};

// What one rank knows of a row whose classes are split across ranks. Without the target, the last
// two are 0.
IN_MEMORY(4, Shard) {
  Summary summary;
  float target_x;
  float target_weight;
};
SIZE_OF(Shard, SHARD_BYTES, 32);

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
};

struct LossParameters {
  RowProblem row;
  LossProblem loss;
  Address mailboxes;  // SPLIT: a summary for each part of each row, filled with UNSENT
  uint patience;
  uint first_class;  // SHARD
};
SHADER(cross_entropy, LossParameters);

struct BackwardParameters {
  RowProblem row;
  Address gradient;  // contiguous, or 0 to overwrite the logits
  Address upstream;  // or 0 for the state's stored_scale
  uint upstream_stride;
};
SHADER(cross_entropy_backward, BackwardParameters);

struct MergeParameters {
  RowProblem row;
  LossProblem loss;
  Address shards;  // [ranks, rows]
};
SHADER(cross_entropy_merge, MergeParameters);

struct TargetParameters {
  Address target;
  Address weight;
  Address state;
  Address sums;
  Address fault;
  int64_t ignore_index;
  uint rows;
  uint classes;  // of all ranks
  uint first_class;
  uint own_classes;
};
SHADER(cross_entropy_targets, TargetParameters);

// A chunk of logits that the product has just written, whose rows are whole, aligned quads.
struct LogitRows {
  Rows logits;
  uint rows;
  uint classes;
  float softcap;
  float logit_scale;
};

struct TokenParameters {
  LogitRows row;
  Address target;  // int64
  Address scores;  // each row's log-probability and entropy; with GRADIENT, their gradients
  Address stats;   // each row's mean logit, log of its squared probabilities' sum, and argmax
  Address fault;
  int64_t ignore_index;
};
SHADER(token_scores, TokenParameters);

// The teacher's logits have WEIGHT_TYPE.
struct DistillParameters {
  LogitRows row;
  Rows teacher;
  Address target;  // int64, and negative for a row that does not count
  Address losses;
  Address upstream;
  uint upstream_stride;
  float beta;
};
SHADER(distillation, DistillParameters);

struct SumParameters {
  Address values;
  Address sums;
  Address divisor;
  uint count;
};
SHADER(sum, SumParameters);

END_FAMILY;
