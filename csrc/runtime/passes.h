// Joins small kernels that follow each other in a graph, since a replayed decoding step spends as
// long on its barriers as on reading the weights.
#pragma once

#include "vulkan/queue/kernel.h"

namespace gpuops::runtime {

// Makes `first` do the work of both, if some kernel can. It then writes all that the two would.
bool fuse(vulkan::Dispatch& first, const vulkan::Dispatch& second);

}  // namespace gpuops::runtime
