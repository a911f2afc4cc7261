// What the rest of the bridge needs from CUDA. A build without cuda.h gets absent.cpp instead.
#pragma once

#include <array>
#include <memory>

#include "bridge/link.h"
#include "vulkan/platform.h"

namespace gpuops::bridge::cuda {

GPUOPS_API bool built();
std::array<uint8_t, 16> uuid(c10::Device device);
std::unique_ptr<Link> make_link(Context& context, c10::Device device);

}  // namespace gpuops::bridge::cuda
