// Checks each target and writes it to its row's state. sums[g] is the weight of the targets among
// workgroup g's THREADS * PER_THREAD rows: the denominator of the mean.
#version 460
#include "../common/base.glsl"
#include "state.glsl"
#include "../common/fault.glsl"
#include "../common/floats.glsl"
#include "reduce.glsl"

// TYPE is that of the class weights, or ABSENT.
layout(constant_id = 3) const uint PER_THREAD = 8;
layout(constant_id = 4) const uint INDEX_BYTES = 8;

struct Parameters {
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
PUSH_CONSTANTS(Parameters p);

void main() {
  uint first = group_index() * THREADS * PER_THREAD;
  if (first >= max(p.rows, 1)) return;
  first += gl_LocalInvocationIndex;
  int64_t targets[PER_THREAD];
  [[unroll]] for (uint i = 0; i < PER_THREAD; ++i) {
    uint row = first + i * THREADS;
    if (row < p.rows) targets[i] = load_index(p.target, row, INDEX_BYTES);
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
      total += TYPE == ABSENT ? 1 : load_float(TYPE, p.weight, target);
    }
    State(at(p.state, row, STATE_BYTES)).target = target;
  }
  total = workgroup_sum(total);
  if (gl_LocalInvocationIndex == 0) Float(at(p.sums, group_index(), 4)).value = total;
}
