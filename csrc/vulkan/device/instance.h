// The process's one Vulkan instance, and the validation layer's reports.
#pragma once

#include <string>
#include <vector>

#include "vulkan/device/api.h"
#include "vulkan/device/physical_device.h"
#include "vulkan/platform.h"

namespace gpuops::vulkan {

// Never destroyed: tensors may be freed after static destructors have run.
class Instance {
 public:
  // Creates the instance on first use. Throws an Error that says what to install.
  static const Instance& get();

  const InstanceApi& api() const { return api_; }
  const std::vector<PhysicalDevice>& devices() const { return devices_; }

 private:
  Instance();

  VkInstance handle_ = VK_NULL_HANDLE;
  InstanceApi api_;
  std::vector<PhysicalDevice> devices_;
};

// What GPUOPS_VALIDATE asks for.
enum class Validation : uint8_t {
  Off,
  Calls,      // "1": the rules for each call, and synchronization
  Addresses,  // "gpu": instrumented kernels check every address that they use
};

Validation validation();

// Prints a finding of the runtime's own checks, and keeps it with the validation layer's.
void report(const std::string& message);
// Removes and returns what has been reported.
GPUOPS_API std::vector<std::string> take_validation_messages();

}  // namespace gpuops::vulkan
