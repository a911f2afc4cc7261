// The kernels that torch.compile writes. `gpuops::_run_generated` launches them.
#pragma once

#include <string>
#include <vector>

#include "vulkan/platform.h"

namespace gpuops::ops::generated {

// Returns the number to launch it by. See plan.h and shaders/generated/parameters.h for the rest.
GPUOPS_API int64_t add(const std::string& name, const std::string& spirv, uint32_t form,
                       int64_t lanes, int64_t held, int64_t cost, std::vector<uint32_t> roles);

}  // namespace gpuops::ops::generated
