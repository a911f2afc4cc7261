// All that gpuops does differently by kind, vendor or driver of a device, each with its cause.
// Other code asks for these traits, and never what the device is.
#pragma once

#include <cstdint>

namespace gpuops::vulkan {

struct DeviceInfo;

struct Tuning {
  // Workgroups take turns on a few cores, so splitting work and prefetching only cost.
  bool few_cores = false;
  uint32_t widest_group = 1024;  // where a kernel is free to choose
  bool slow_compiler = false;    // long unrolled code takes it minutes
  bool slow_matrices = false;    // only the floating product gains from cooperative matrices
  bool short_loops = false;      // a shader's loops end after 65,535 iterations in all

  bool pins_imports = true;            // an import costs as many pages as its extent has
  bool grants_oversize_memory = true;  // beyond the largest allocation that it advertises
  // Waking from a sleep takes longer than a small kernel, so a wait polls for this long first.
  int64_t poll_us = 500;
  // The most work for one submission. Desktop drivers reset the GPU after about 2 s, and a slow
  // device of each kind does this in 0.5 s.
  int64_t submission_bytes = 0;
  double submission_flops = 0;
};

// Sets `tuning`, and the features that Vulkan has no query for.
void tune(DeviceInfo& device);
bool has_working_matrices(const DeviceInfo& device);

}  // namespace gpuops::vulkan
