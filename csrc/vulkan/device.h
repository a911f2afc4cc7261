// A logical device, and ownership of the objects made from it.
#pragma once

#include <optional>
#include <utility>

#include "vulkan/api.h"
#include "vulkan/physical_device.h"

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
  uint32_t queue_family() const { return physical_.queue_family; }

  // Among the `allowed` types that have the `required` flags, the first that has the most of
  // `preferred` and the fewest of `avoided`.
  std::optional<uint32_t> memory_type(uint32_t allowed, VkMemoryPropertyFlags required,
                                      VkMemoryPropertyFlags preferred = 0,
                                      VkMemoryPropertyFlags avoided = 0) const;

  // Makes an invalid but harmless call, to prove that the validation layer is listening.
  void provoke_validation() const;

 private:
  const PhysicalDevice& physical_;
  VkDevice handle_;
  DeviceApi api_;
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
