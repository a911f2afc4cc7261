#include "runtime/resident_ranges.h"

#include <algorithm>

namespace gpuops::runtime {

void ResidentRanges::add(const void* start, Range range) {
  const std::scoped_lock lock(mutex_);
  ranges_.emplace(reinterpret_cast<uintptr_t>(start), std::move(range));
}

ResidentRanges::Range ResidentRanges::remove(const void* start) {
  const std::scoped_lock lock(mutex_);
  return std::move(ranges_.extract(reinterpret_cast<uintptr_t>(start)).mapped());
}

std::optional<ResidentRanges::Range> ResidentRanges::find(const void* address) const {
  const auto key = reinterpret_cast<uintptr_t>(address);
  const std::scoped_lock lock(mutex_);
  const auto after = ranges_.upper_bound(key);
  if (after == ranges_.begin()) return std::nullopt;
  const auto& [start, whole] = *std::prev(after);
  if (key - start >= whole.size) return std::nullopt;
  Range rest = whole;
  rest.size -= key - start;
  rest.span.offset += key - start;
  return rest;
}

size_t ResidentRanges::count(c10::DeviceType device_type) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count_if(
      ranges_, [&](const auto& entry) { return entry.second.device_type == device_type; });
}

ResidentRanges& resident_ranges() {
  static auto* const instance = new ResidentRanges;
  return *instance;
}

}  // namespace gpuops::runtime
