// The part of a kernel's grid that one dispatch covers; see csrc/ops/sliced_dispatch.h.
#ifndef GPUOPS_SHADERS_GROUPS_H
#define GPUOPS_SHADERS_GROUPS_H
#include "interface.h"

BEGIN_FAMILY(common);

struct Groups {
  uint first;
  uint count;
};

END_FAMILY;
#endif
