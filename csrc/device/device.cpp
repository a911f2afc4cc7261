#include "device/device.h"

#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "device/allocator.h"
#include "device/generator.h"
#include "device/registration.h"
#include "device/transfers.h"
#include "runtime/devices.h"

namespace gpuops::device {
namespace {

std::atomic<bool> registered{false};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return deviceCount() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(runtime::torch_devices().size());
  }
  c10::DeviceIndex getCurrentDevice() const override { return current().index(); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator({kType, index});
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator({kType, index});
  }

  // Where there is CUDA, torch pins with that, and asks this device all the same.
  bool isPinnedPtr(const void* data) const override {
    return is_pinned(data) || at::globalContext().isPinnedPtr(data, c10::kCUDA);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(*storage.unsafeGetStorageImpl(), bytes);
  }
};

}  // namespace

void register_device() {
  if (registered.exchange(true)) return;
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  // Until then, torch does not ask whether a tensor is pinned. It opens no GPU.
  at::globalContext().lazyInitDevice(kType);
  register_guard();
  register_allocator();
  register_profiler();
  at::setHostAllocator(kType, pinned_allocator());
  Kernels::register_all();
}

}  // namespace gpuops::device
