#include "vulkan/queue/timeline.h"

#include <chrono>

#include "vulkan/settings.h"

namespace gpuops::vulkan {
namespace {

constexpr auto kDescriptor = VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT;

}  // namespace

Timeline::Timeline(const Device& device, bool exportable) : device_(device) {
  const VkExportSemaphoreCreateInfo export_info{
      .sType = VK_STRUCTURE_TYPE_EXPORT_SEMAPHORE_CREATE_INFO, .handleTypes = kDescriptor};
  const VkSemaphoreTypeCreateInfo type{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                       .pNext = exportable ? &export_info : nullptr,
                                       .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo create{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO,
                                     .pNext = &type};
  semaphore_ = {device, device.api().CreateSemaphore, create, "vkCreateSemaphore"};
}

uint64_t Timeline::value() const {
  uint64_t value = 0;
  const VkResult result =
      device_.api().GetSemaphoreCounterValue(device_.handle(), handle(), &value);
  // A driver may release the waiters of a lost device by moving its timelines to the end.
  device_.check(value == UINT64_MAX ? VK_ERROR_DEVICE_LOST : result, "vkGetSemaphoreCounterValue");
  return value;
}

void Timeline::wait(uint64_t target) const {
  using Clock = std::chrono::steady_clock;
  const std::chrono::microseconds patience(device_.info().tuning.poll_us);
  for (const auto deadline = Clock::now() + patience; Clock::now() < deadline;) {
    if (value() >= target) return;
  }
  VkSemaphore semaphore = handle();
  const VkSemaphoreWaitInfo info{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                 .semaphoreCount = 1,
                                 .pSemaphores = &semaphore,
                                 .pValues = &target};
  device_.check(device_.api().WaitSemaphores(device_.handle(), &info, UINT64_MAX),
                "vkWaitSemaphores");
  // The wait may also succeed because the device is lost.
  if (value() < target) device_.check(VK_ERROR_DEVICE_LOST, "vkWaitSemaphores");
}

void Timeline::force(uint64_t target) const {
  const VkSemaphoreSignalInfo info{
      .sType = VK_STRUCTURE_TYPE_SEMAPHORE_SIGNAL_INFO, .semaphore = handle(), .value = target};
  device_.api().SignalSemaphore(device_.handle(), &info);
}

int Timeline::export_fd() const {
  const VkSemaphoreGetFdInfoKHR info{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_GET_FD_INFO_KHR,
                                     .semaphore = handle(),
                                     .handleType = kDescriptor};
  int fd = -1;
  check(device_.api().GetSemaphoreFdKHR(device_.handle(), &info, &fd), "vkGetSemaphoreFdKHR");
  return fd;
}

}  // namespace gpuops::vulkan
