// A logical device, and ownership of the objects made from it.
#pragma once

#include <atomic>
#include <optional>
#include <utility>

#include "vulkan/device/api.h"
#include "vulkan/device/physical_device.h"

namespace gpuops::vulkan {

class Device {
 public:
  explicit Device(const PhysicalDevice& physical);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  VkDevice handle() const { return handle_; }
  const DeviceApi& api() const { return api_; }
  const DeviceInfo& info() const { return physical_.info; }
  const PhysicalDevice& physical() const { return physical_; }
  uint32_t queue_family() const { return physical_.queue_family; }

  // Like vulkan::check, but once the device is lost every call fails. A lost device may go on
  // reporting success for work that it never ran.
  void check(VkResult result, const char* call) const;
  bool is_lost() const { return lost_; }

 private:
  friend class Memory;

  const PhysicalDevice& physical_;
  VkDevice handle_;
  DeviceApi api_;
  mutable std::atomic<bool> lost_{false};
  mutable std::atomic<uint32_t> allocations_{0};
};

// Owns one Vulkan object; `Destroy` is the member of DeviceApi that ends it.
template <class Handle, auto Destroy>
class Owned {
 public:
  Owned() = default;
  Owned(const Device& device, Handle handle) : device_(&device), handle_(handle) {}

  // Calls a vkCreate* or vkAllocateMemory function.
  template <class Create, class Info>
  Owned(const Device& device, Create create, const Info& info, const char* call)
      : device_(&device) {
    check(create(device.handle(), &info, nullptr, &handle_), call);
  }

  Owned(Owned&& other) noexcept
      : device_(other.device_), handle_(std::exchange(other.handle_, Handle{})) {}
  Owned& operator=(Owned&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Owned() {
    if (handle_ != Handle{}) (device_->api().*Destroy)(device_->handle(), handle_, nullptr);
  }

  Handle get() const { return handle_; }

 private:
  const Device* device_ = nullptr;
  Handle handle_{};
};

}  // namespace gpuops::vulkan
