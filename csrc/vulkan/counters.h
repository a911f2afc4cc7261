// Process-wide running totals, behind gpuops.stats().
#pragma once

#include <atomic>
#include <cstdint>

#include "vulkan/platform.h"

namespace gpuops::vulkan {

class Gauge {
 public:
  void add(uint64_t bytes) {
    const uint64_t now = current_ += bytes;
    uint64_t seen = peak_;
    while (seen < now && !peak_.compare_exchange_weak(seen, now)) {
    }
  }
  void remove(uint64_t bytes) { current_ -= bytes; }
  void reset_peak() { peak_ = current_.load(); }
  uint64_t current() const { return current_; }
  uint64_t peak() const { return peak_; }

 private:
  std::atomic<uint64_t> current_{0};
  std::atomic<uint64_t> peak_{0};
};

struct Counters {
  std::atomic<uint64_t> dispatches{0};
  std::atomic<uint64_t> submissions{0};
  std::atomic<uint64_t> pipelines{0};
  std::atomic<uint64_t> bytes_staged{0};
  Gauge allocated;  // in use
  Gauge reserved;   // in use or cached
  Gauge imported;   // torch's CUDA memory that Vulkan holds
};

GPUOPS_API extern Counters counters;

}  // namespace gpuops::vulkan
