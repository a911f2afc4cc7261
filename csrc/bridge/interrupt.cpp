#include "bridge/interrupt.h"

#include <atomic>

namespace gpuops::bridge {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};

}  // namespace

void set_interrupt_check(void (*check)()) {
  interrupt_check = check;
}

void check_interrupt() {
  if (const auto check = interrupt_check.load()) check();
}

}  // namespace gpuops::bridge
