// Moving bytes between the host and a device, and the pinned memory that needs no staging.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

namespace gpuops::device {

// Has read the source when it returns, so the caller may free or change it.
void upload(c10::Device device, void* to, const void* from, size_t bytes, bool may_wait);
// Waits for all earlier ops, and raises any fault that they recorded.
void download(c10::Device device, void* to, const void* from, size_t bytes);

at::HostAllocator* pinned_allocator();
bool is_pinned(const void* data);

}  // namespace gpuops::device
