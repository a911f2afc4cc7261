#include "vulkan/counters.h"

namespace gpuops::vulkan {

Counters counters;

}  // namespace gpuops::vulkan
