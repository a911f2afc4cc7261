#include "vulkan/tuning.h"

#include "vulkan/arithmetic.h"
#include "vulkan/device_info.h"

namespace gpuops::vulkan {
namespace {

constexpr uint32_t kNvidia = 0x10DE;

constexpr Tuning kDiscrete{.submission_bytes = 32 * kGiB, .submission_flops = 2e12};
constexpr Tuning kIntegrated{.submission_bytes = 4 * kGiB, .submission_flops = 1e11};
// Lavapipe; its short loops are those of version 22. It needs the core that a wait would poll on.
// It has no watchdog, but Ctrl-C waits for a submission too.
constexpr Tuning kSoftware{.few_cores = true,
                           .widest_group = 64,
                           .slow_compiler = true,
                           .slow_matrices = true,
                           .short_loops = true,
                           .pins_imports = false,
                           .grants_oversize_memory = false,
                           .poll_us = 0,
                           .submission_bytes = 256 * kMiB,
                           .submission_flops = 4e9};

}  // namespace

void tune(DeviceInfo& device) {
  device.tuning = device.kind == DeviceKind::Discrete ? kDiscrete
                  : device.is_software()              ? kSoftware
                                                      : kIntegrated;
  device.features.unified_memory = device.kind == DeviceKind::Integrated || device.is_software();
  // Vulkan promises neither, so they are on only where they are tested.
  device.features.native_half = device.features.concurrent_groups = device.vendor == kNvidia;
}

bool has_working_matrices(const DeviceInfo& device) {
  // Lavapipe lists them at 16 lanes too, and crashes compiling them.
  return !device.is_software() || device.subgroup_size == 8;
}

}  // namespace gpuops::vulkan
