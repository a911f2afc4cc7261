#include "device/missing.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace gpuops::device {
namespace {

[[noreturn]] void refuse() {
  TORCH_CHECK(false,
              "PyTorch is not linked with support for vulkan devices. To use gpuops' device, "
              "`import gpuops.device` or call gpuops.hf.use_vulkan() first.");
}

struct Refusing final : c10::impl::NoOpDeviceGuardImpl<c10::kVulkan> {
  c10::Device exchangeDevice(c10::Device /*device*/) const override { refuse(); }
  c10::Device getDevice() const override { refuse(); }
  void setDevice(c10::Device /*device*/) const override { refuse(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 0; }
};

}  // namespace

void explain_missing_device() {
  if (c10::impl::hasDeviceGuardImpl(c10::kVulkan)) return;
  const c10::impl::DeviceGuardImplRegistrar registrar(c10::kVulkan, new Refusing);
}

}  // namespace gpuops::device
