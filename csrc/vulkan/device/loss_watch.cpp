#include "vulkan/device/loss_watch.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace gpuops::vulkan {
namespace {

using namespace std::chrono_literals;

// Held round each call into the driver, and from exit on, when the driver unloads.
std::timed_mutex& driver_mutex() {
  static auto* const instance = new std::timed_mutex;
  return *instance;
}

// Vulkan has no query for it, but reading any timeline fails. Nothing else uses `probe`.
void wait_for_loss(const Device& device, const Timeline& probe) {
  while (!device.is_lost()) {
    std::this_thread::sleep_for(500ms);
    const std::scoped_lock lock(driver_mutex());
    try {
      probe.value();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the device notes a loss
    }
  }
}

}  // namespace

LossWatch::LossWatch(const Device& device, const Timeline& timeline, const char* warning)
    : expected_(std::make_shared<std::atomic<uint64_t>>(0)) {
  static std::once_flag registered;
  // Only try: a forked child may inherit the mutex locked.
  std::call_once(registered, [] { std::atexit([] { (void)driver_mutex().try_lock_for(1s); }); });
  std::thread([&device, &timeline, warning, expected = expected_, probe = Timeline(device, false)] {
    wait_for_loss(device, probe);
    std::fprintf(stderr, "%s\n", warning);
    // Again and again, since the other API's queued signals move the timeline back.
    for (;; std::this_thread::sleep_for(10ms)) {
      const std::scoped_lock lock(driver_mutex());
      timeline.force(*expected);
    }
  }).detach();
}

}  // namespace gpuops::vulkan
