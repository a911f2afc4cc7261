// Switches that force a path the device would not choose, for tests and tuning sweeps.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "vulkan/platform.h"

namespace gpuops::vulkan {

// The comma-separated items of an environment variable.
std::vector<std::string> environment_list(const char* variable);

// The override of `name`, from GPUOPS_TUNE (name=value,...) or `set_tuning`, else `chosen`.
int64_t tuned(std::string_view name, int64_t chosen);
GPUOPS_API void set_tuning(const std::string& name, std::optional<int64_t> value);

}  // namespace gpuops::vulkan
