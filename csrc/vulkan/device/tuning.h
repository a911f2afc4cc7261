// All that gpuops does differently by kind, vendor or driver of a device, each with its cause.
// Other code asks for these traits, and never what the device is.
#pragma once

#include <cstdint>
#include <vector>

namespace gpuops::vulkan {

struct DeviceInfo;

struct Tuning {
  // Workgroups take turns on a few cores, so splitting work and prefetching only cost.
  bool few_cores = false;
  uint32_t widest_group = 1024;  // where a kernel is free to choose
  // A thread has at most 128 words of them, where other GPUs give it twice that.
  bool few_registers = false;
  bool slow_compiler = false;   // long unrolled code takes it minutes
  bool slow_matrices = false;   // only the floating product gains from cooperative matrices
  bool short_loops = false;     // a shader's loops end after 65,535 iterations in all
  bool costly_precise = false;  // each `precise` operation becomes a call
  // It keeps float16's unasked. If asked, it keeps float32's too, and slows exp2.
  bool keeps_denormals = false;

  bool pins_imports = true;            // an import costs as many pages as its extent has
  bool grants_oversize_memory = true;  // beyond the largest allocation that it advertises
  bool has_watchdog = true;
  // Head sizes and tile sizes specialize kernels, so there is no natural bound.
  int64_t most_pipelines = 2048;
  // Waking from a sleep takes longer than a small kernel, so a wait polls for this long first.
  int64_t poll_us = 500;
};

// Sets `tuning`, and turns off the features that this device is not known to have, or not to gain
// from. It may choose another `subgroup_size`. It comes before the queries for matrices.
void tune(DeviceInfo& device);

// Of a GPU that two drivers list, keeps the better one's entry.
void drop_duplicates(std::vector<DeviceInfo>& devices);

}  // namespace gpuops::vulkan
