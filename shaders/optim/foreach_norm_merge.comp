// The second pass of the norm of each tensor in a list: a workgroup for each entry merges what
// foreach_norm.comp left. TYPE is the results'.
#include "norm.glsl"

void main() {
  uint index = group_index();
  if (index >= p.table.size) return;
  Entry entry = entry_at(index);
  uint next = entry_at(min(index + 1, p.table.size - 1)).first_group;
  uint end = index + 1 < p.table.size ? next : p.table.end_group;
  float total = 0;
  for (uint group = entry.first_group + gl_LocalInvocationIndex; group < end; group += THREADS)
    total = combined(total, Float(at(p.partials, group, 4)).value);
  total = combined_over_workgroup(total);
  if (gl_LocalInvocationIndex == 0)
    store_float(entry.slots[RESULT], 0, OPERATION == NORM_2 ? sqrt(total) : total);
}
