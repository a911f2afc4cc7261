// What the runtime asks of csrc/interop, which serves CPU and CUDA tensors.
#pragma once

#include <array>
#include <memory>

#include "runtime/link.h"
#include "vulkan/platform.h"

namespace gpuops::interop {

using namespace runtime;

std::unique_ptr<Link> make_host_link(Context& context);

// A build without cuda.h gets absent.cpp for these.
namespace cuda {
GPUOPS_API bool built();
std::array<uint8_t, 16> uuid(c10::Device device);
std::unique_ptr<Link> make_link(Context& context, c10::Device device);
}  // namespace cuda

}  // namespace gpuops::interop
