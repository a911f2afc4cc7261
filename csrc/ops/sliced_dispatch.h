// Dispatches a grid in as many slices as the watchdog needs.
#pragma once

#include "runtime/launch.h"
#include "shaders/common/groups.h"
#include "vulkan/device/speed.h"

namespace gpuops::ops {

// The kernel's parameters have `Groups groups`. A workgroup takes as long as `group_bytes` of
// traffic would.
template <class Parameters, class Constants>
void dispatch_sliced(runtime::Launch& launch, vulkan::Kernel<Parameters, Constants> kernel,
                     std::type_identity_t<Parameters> parameters, int64_t groups,
                     int64_t group_bytes) {
  TORCH_CHECK(groups <= UINT32_MAX, "gpuops: too many workgroups for ", kernel.shader);
  const auto dispatch_slice = [&](runtime::Chunk slice) {
    parameters.groups = {static_cast<uint32_t>(slice.first), static_cast<uint32_t>(slice.count)};
    launch.dispatch(kernel, parameters, slice.count);
  };
  const double flops = static_cast<double>(groups * group_bytes) * vulkan::kFlopsPerByte;
  launch.for_chunks(groups, {}, dispatch_slice, {.flops = flops});
}

}  // namespace gpuops::ops
