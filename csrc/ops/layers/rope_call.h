// One dispatch of the rotation, which a graph may extend by the norm before it and the cache write
// after it.
#pragma once

#include "runtime/passes.h"
#include "shaders/layers/rope.comp"

namespace gpuops::ops::layers {

struct RopeCall {
  using Call = vulkan::Call<shaders::rope::Parameters, shaders::rope::Constants>;

  Call call;
  uint32_t shuffled;  // the threads that are sure to share a subgroup
  shaders::rope::Extras extras{};

  Call lowered(runtime::Keep keep) const;
};

}  // namespace gpuops::ops::layers
