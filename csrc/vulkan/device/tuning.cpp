#include "vulkan/device/tuning.h"

#include <algorithm>
#include <utility>

#include "vulkan/device/api.h"
#include "vulkan/device/device_info.h"
#include "vulkan/settings.h"

namespace gpuops::vulkan {
namespace {

constexpr uint32_t kApple = 0x106B;
constexpr uint32_t kIntel = 0x8086;
constexpr uint32_t kNvidia = 0x10DE;
constexpr uint32_t kQualcomm = 0x5143;
// The VkDriverIds of Mesa on NVIDIA's and Apple's GPUs, which old headers lack.
constexpr uint32_t kNvk = 24;
constexpr uint32_t kHoneykrisp = 26;

// Lavapipe; its short loops are those of version 22. It needs the core that a wait would poll on,
// and some 7 MB for each pipeline.
constexpr Tuning kSoftware{.few_cores = true,
                           .widest_group = 64,
                           .slow_compiler = true,
                           .slow_matrices = true,
                           .short_loops = true,
                           .pins_imports = false,
                           .grants_oversize_memory = false,
                           .has_watchdog = false,
                           .most_pipelines = 512,
                           .poll_us = 0};

bool has_working_matrices(const DeviceInfo& device) {
  // Lavapipe lists them at 16 lanes too, and crashes compiling them.
  if (device.is_software()) return device.subgroup_size == 8;
  // Before Xe2, the first whose subgroups have at least 16 lanes, llama.cpp finds them slower.
  if (device.vendor == kIntel) return device.narrowest_subgroup >= 16;
  if (device.driver_id == VK_DRIVER_ID_AMD_PROPRIETARY ||
      device.driver_id == VK_DRIVER_ID_AMD_OPEN_SOURCE) {
    // AMD's own drivers list them without the hardware, which came with RDNA3 and its mixed dot
    // product. On an integrated Radeon 860M, asking for their shapes has crashed the driver.
    return device.mixed_sign_dot && device.kind == DeviceKind::Discrete;
  }
  return true;
}

// Of two drivers for one GPU, the lower is the one that is quicker, and more used.
int rank_of_driver(const DeviceInfo& device) {
  switch (device.driver_id) {
    case VK_DRIVER_ID_MESA_RADV:
    case VK_DRIVER_ID_NVIDIA_PROPRIETARY:
    case VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA:
      return 0;
    case VK_DRIVER_ID_AMD_OPEN_SOURCE:
    case VK_DRIVER_ID_AMD_PROPRIETARY:
    case VK_DRIVER_ID_INTEL_PROPRIETARY_WINDOWS:
    case kNvk:
      return 1;
    default:
      return 2;
  }
}

}  // namespace

void drop_duplicates(std::vector<DeviceInfo>& devices) {
  const std::vector<DeviceInfo> all = devices;
  std::erase_if(devices, [&](const DeviceInfo& device) {
    // One driver may give two cards one UUID, and software drivers share nothing.
    return !device.is_software() && std::ranges::any_of(all, [&](const DeviceInfo& other) {
      return other.uuid == device.uuid && other.driver_id != device.driver_id &&
             std::pair(rank_of_driver(other), other.index) <
                 std::pair(rank_of_driver(device), device.index);
    });
  });
}

void tune(DeviceInfo& device) {
  Features& features = device.features;
  features.unified_memory &= device.kind == DeviceKind::Integrated || device.is_software();
  // Vulkan promises neither of these two, so they are on only where they are tested.
  features.native_half &= device.driver_id == VK_DRIVER_ID_NVIDIA_PROPRIETARY;
  features.concurrent_groups &= device.vendor == kNvidia;
  features.cooperative_matrix &= features.full_subgroups && has_working_matrices(device);
  // Mesa offers parts of it, but the kernel is written round NVIDIA's compiler.
  features.cooperative_matrix2 &= device.driver_id == VK_DRIVER_ID_NVIDIA_PROPRIETARY;

  // Intel, Apple and Qualcomm do not tell. These are the middle of their ranges.
  if (device.cores == 0) device.cores = device.kind == DeviceKind::Discrete ? 24 : 8;

  Tuning& tuning = device.tuning = device.is_software() ? kSoftware : Tuning{};
  // SPIRV-Cross does that as it turns the kernels into Metal.
  tuning.costly_precise = tuned("costly_precise", device.driver_id == VK_DRIVER_ID_MOLTENVK) != 0;
  tuning.keeps_denormals = device.driver_id == VK_DRIVER_ID_NVIDIA_PROPRIETARY;
  const bool apple = device.vendor == kApple || device.driver_id == kHoneykrisp;
  const bool few_registers = apple || device.vendor == kIntel || device.vendor == kQualcomm;
  tuning.few_registers = tuned("few_registers", few_registers) != 0;
  // They give a thread fewer still in a wide workgroup.
  if (tuning.few_registers) tuning.widest_group = std::min(tuning.widest_group, 256U);
  // An Intel subgroup has the same registers however many lanes share them.
  if (device.vendor == kIntel && device.narrowest_subgroup != 0) {
    device.subgroup_size = device.narrowest_subgroup;
  }
}

}  // namespace gpuops::vulkan
