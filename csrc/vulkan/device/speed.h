// How much work one submission may hold. Windows and Linux reset a GPU that takes 2 s over one.
#pragma once

#include "vulkan/device/device.h"

namespace gpuops::vulkan {

// What the slowest GPUs are given, and the quickest.
constexpr double kLeastSubmissionFlops = 0x1p32;
constexpr double kMostSubmissionFlops = 0x1p41;
// A byte of traffic counts as this many operations, since slow GPUs are bound by those either way.
constexpr double kFlopsPerByte = 16;

// Times a kernel, for about a tenth of a second. Nothing else may use the device's queue meanwhile.
double measure_submission_flops(const Device& device);

}  // namespace gpuops::vulkan
