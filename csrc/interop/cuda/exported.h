// Vulkan memory that CUDA has mapped too.
#pragma once

#include "runtime/context.h"
#include "runtime/interop.h"

namespace gpuops::interop::cuda {

// The buffer's last owner unmaps it from CUDA, after waiting for CUDA's work.
std::shared_ptr<const vulkan::Buffer> allocate_exported(Context& context, c10::Device device,
                                                        uint64_t bytes);

// CUDA's pointer to a position in such a buffer.
std::byte* cuda_pointer(const vulkan::Span& span);

}  // namespace gpuops::interop::cuda
