// The interface of batch norm and group norm, over [batch, channel, place] or with the channels
// last. channel_sums leaves two sums for each piece of a channel's places, channel_merge merges
// those of a statistic, and channel_apply writes the result.
//
// Forward, the sums are a mean and the squares about it. Backward, they are those of the upstream
// gradient, and of that times the normalized input.
#ifndef GPUOPS_SHADERS_CHANNELS_H
#define GPUOPS_SHADERS_CHANNELS_H
#include "../common/groups.h"

BEGIN_FAMILY(channel_norm);

BEGIN_CONSTANTS;
CONSTANT(3, bool, BACKWARD, false);
CONSTANT(4, bool, CHANNELS_LAST, false);
CONSTANT(5, uint, ITEMS, 4);  // a vector's, or 1 where a pixel is not whole vectors
END_CONSTANTS;

// Bits of `options`.
const uint WEIGHTED = 1;
const uint BIASED = 2;
const uint OVER_BATCH = 4;  // a statistic is one channel's, and not one group's of one image
const uint RUNNING = 8;     // the statistics are not the input's own, and `spreads` are variances

struct Problem {
  uint batches;
  uint channels;
  uint places;
  uint piece_places;
  uint group_channels;
  uint options;
  uint weight_type;  // and the bias's
  uint running_type;
  float epsilon;
};

struct Parameters {
  Address x;
  Address upstream;
  Address result;  // for channel_sums, float32 [batch, channel, piece, 2]
  Address weight;
  Address bias;
  Address means;
  Address spreads;  // the inverses of the deviations
  Address sums[2];  // merged
  Groups groups;
  Problem problem;
  uint sharer_bits;
  uint shares;  // pieces of one channel each, or with CHANNELS_LAST of ITEMS channels
};
SHADER(channel_sums, Parameters);
SHADER(channel_apply, Parameters);

struct MergeParameters {
  Address pieces;
  Address weight;      // it weighs the backward sums of a group
  Address results[2];  // float32: the means and the spreads, or the backward sums
  Address running[2];  // with RUNNING, the means and variances to update
  Groups groups;
  Problem problem;
  float momentum;
};
SHADER(channel_merge, MergeParameters);

END_FAMILY;
#endif
