#include "runtime/interrupt.h"

#include <atomic>

namespace gpuops::runtime {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};
std::atomic<void (*)(std::recursive_mutex&)> lock_wait{
    +[](std::recursive_mutex& mutex) { mutex.lock(); }};

}  // namespace

void set_interrupt_check(void (*check)()) {
  interrupt_check = check;
}

void check_interrupt() {
  if (const auto check = interrupt_check.load()) check();
}

void set_lock_wait(void (*wait)(std::recursive_mutex& mutex)) {
  lock_wait = wait;
}

std::unique_lock<std::recursive_mutex> lock_device(std::recursive_mutex& mutex) {
  if (!mutex.try_lock()) lock_wait.load()(mutex);
  return {mutex, std::adopt_lock};
}

}  // namespace gpuops::runtime
