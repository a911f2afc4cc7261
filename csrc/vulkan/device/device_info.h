// What a physical device can do, in terms free of Vulkan types.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "vulkan/device/tuning.h"
#include "vulkan/platform.h"

namespace gpuops::vulkan {

// In order of preference.
enum class DeviceKind : uint8_t { Discrete, Integrated, Virtual, Software };

GPUOPS_API const char* to_string(DeviceKind kind);

// Optional abilities. GPUOPS_DISABLE turns each off by its name.
struct Features {
  bool unified_memory = false;       // kernels read system memory at full speed
  bool host_import = false;          // kernels can address ordinary host memory
  bool mapped_video = false;         // the CPU can map all of the device's own memory
  bool external_memory = false;      // memory and semaphores can be shared by file descriptor
  bool sparse_binding = false;       // several allocations can back one buffer
  bool full_subgroups = false;       // a pipeline can demand that every subgroup is full
  bool native_half = false;          // quick ways of rounding to 16 bits are known to be exact
  bool concurrent_groups = false;    // workgroups launched together run at the same time
  bool integer_dot = false;          // one instruction multiplies and sums four pairs of bytes
  bool cooperative_matrix = false;   // KHR: a subgroup multiplies small matrices
  bool bfloat16_matrices = false;    // those take bfloat16 too
  bool cooperative_matrix2 = false;  // NV: a sum becomes an operand in registers
  bool float_controls = false;       // every instruction can be made to keep infinities and NaN
  bool half_denormals = false;       // unpacking float16 can be made to keep them
  bool timestamps = false;

  GPUOPS_API std::vector<std::pair<std::string, bool*>> by_name();
};

struct MatrixShape {
  uint32_t m = 0;
  uint32_t n = 0;
  uint32_t k = 0;
};

struct DeviceInfo {
  int index = 0;
  std::string name;
  std::string driver;
  std::string api_version;
  DeviceKind kind = DeviceKind::Software;
  uint32_t vendor = 0;     // the PCI number
  uint32_t driver_id = 0;  // a VkDriverId
  std::array<uint8_t, 16> uuid{};
  std::vector<std::string> missing;  // required features that the device lacks
  Features features;
  Tuning tuning;

  uint64_t memory_bytes = 0;
  uint64_t max_allocation_bytes = 0;
  uint64_t host_import_alignment = 0;
  bool reads_resident_quickly = false;  // with the CPU
  uint32_t subgroup_size = 0;           // of full subgroups
  uint32_t narrowest_subgroup = 0;      // that a pipeline may ask for; 0 if it may not
  bool quick_dot = false;               // `integer_dot` is not emulated
  bool mixed_sign_dot = false;          // nor is its form for signed times unsigned bytes
  uint32_t cores = 0;                   // a guess, where the driver does not tell
  uint32_t max_threads = 0;
  uint32_t max_shared_bytes = 0;
  float timestamp_period_ns = 0;
  // Of a subgroup's cooperative matrices; all 0 for a type that has none.
  MatrixShape float16_shape;
  MatrixShape bfloat16_shape;
  MatrixShape int8_shape;

  bool usable() const { return missing.empty(); }
  bool is_software() const { return kind == DeviceKind::Software; }
};

}  // namespace gpuops::vulkan
