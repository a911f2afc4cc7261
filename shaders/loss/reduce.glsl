// Reductions over a workgroup, in a fixed order. Subgroups have at least 4 lanes and need not be
// full, so lanes are counted and not assumed.
const uint MAX_SUBGROUPS = THREADS / 4 + 1;

uint lane_rank() {
  return subgroupBallotExclusiveBitCount(subgroupBallot(true));
}

uint lane_count() {
  return subgroupBallotBitCount(subgroupBallot(true));
}

shared float subgroup_sums[MAX_SUBGROUPS];

// At most once in a kernel: it does not wait for earlier readers of its shared memory.
float workgroup_sum(float x) {
  x = subgroupAdd(x);
  if (subgroupElect()) subgroup_sums[gl_SubgroupID] = x;
  barrier();
  x = 0;
  uint lanes = lane_count();
  for (uint i = lane_rank(); i < gl_NumSubgroups; i += lanes) x += subgroup_sums[i];
  return subgroupAdd(x);
}
