// Each row's loss and state, from the shards that the ranks have exchanged. A thread for each row.
// `row.classes` counts the classes of all ranks, and `row.parts` the ranks.
#include "parameters.h"
PUSH_CONSTANTS(MergeParameters);
#include "result.glsl"

void main() {
  uint row = group_index() * THREADS + THREAD;
  if (row >= p.row.rows) return;
  int target = State(at(p.row.state, row, STATE_BYTES)).target;
  if (target < 0) {
    store_invalid_row(row, target);
    return;
  }
  Summary s = NOTHING;
  float target_x = 0;
  float w = 0;
  for (uint rank = 0; rank < p.row.parts; ++rank) {
    Shard shard = Shard(p.shards + (uint64_t(rank) * p.row.rows + row) * SHARD_BYTES);
    merge(s, shard.summary);
    target_x += shard.target_x;
    w += shard.target_weight;
  }
  float denominator = load_optional(p.loss.denominator, p.row.state, 1);
  store_valid_row(row, s, target_x, w, factors_of(s, w, denominator));
}
