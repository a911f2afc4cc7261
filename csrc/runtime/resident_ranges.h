// Which addresses belong to resident memory. CPU and CUDA pointers share one address space.
#pragma once

#include <c10/core/DeviceType.h>

#include <map>
#include <mutex>
#include <optional>

#include "vulkan/memory/buffer.h"

namespace gpuops::runtime {

class Context;

class ResidentRanges {
 public:
  struct Range {
    uint64_t size;
    c10::DeviceType device_type;
    Context* context;
    vulkan::Span span;  // no buffer if the range is host memory that is imported piece by piece
  };

  void add(const void* start, Range range);
  Range remove(const void* start);
  // The rest of the range that holds `address`, from there on.
  std::optional<Range> find(const void* address) const;
  size_t count(c10::DeviceType device_type) const;

 private:
  mutable std::mutex mutex_;
  std::map<uintptr_t, Range> ranges_;
};

ResidentRanges& resident_ranges();

}  // namespace gpuops::runtime
