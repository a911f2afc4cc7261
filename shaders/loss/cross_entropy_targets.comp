// Checks each target and writes it to its row's state, if there is one. sums[g] is the weight of
// the targets among workgroup g's THREADS * PER_THREAD rows: the denominator of the mean.
#include "parameters.h"
#include "../common/fault.glsl"
#include "../common/floats.glsl"
#include "reduce.glsl"
#include "targets.glsl"

PUSH_CONSTANTS(TargetParameters);

void main() {
  uint first = group_index() * THREADS * PER_THREAD;
  if (first >= max(p.rows, 1)) return;
  first += gl_LocalInvocationIndex;
  int64_t targets[PER_THREAD];
  [[unroll]] for (uint i = 0; i < PER_THREAD; ++i) {
    uint row = first + i * THREADS;
    if (row < p.rows) targets[i] = load_target(p.target, row, INDEX_BYTES);
  }
  float total = 0;
  [[unroll]] for (uint i = 0; i < PER_THREAD; ++i) {
    uint row = first + i * THREADS;
    if (row >= p.rows) continue;
    int target = int(targets[i]) - int(p.first_class);
    if (targets[i] == p.ignore_index) {
      target = IGNORED;
    } else if (uint64_t(targets[i]) >= p.classes) {
      raise_fault(p.fault, targets[i], p.classes);
      target = OUT_OF_RANGE;
    } else if (uint(target) >= p.own_classes) {
      target = ON_ANOTHER_RANK;
    } else {
      total += WEIGHT_TYPE == ABSENT ? 1 : load_float(WEIGHT_TYPE, p.weight, target);
    }
    if (p.state != 0) State(at(p.state, row, STATE_BYTES)).target = target;
  }
  total = workgroup_sum(total);
  if (gl_LocalInvocationIndex == 0) Float(at(p.sums, group_index(), 4)).value = total;
}
