// The memory that some dispatches touch, to tell which of them need no barrier between them.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdint>

namespace gpuops::runtime {

class Footprint {
 public:
  // It conflicts with any other that is not empty.
  static Footprint unknown() {
    Footprint footprint;
    footprint.unknown_ = true;
    return footprint;
  }

  void add(uint64_t address, int64_t bytes, bool written) {
    unknown_ = unknown_ || ranges_.size() == kMostRanges;
    if (!unknown_) ranges_.push_back({address, address + bytes, written});
  }

  void add(const Footprint& other) {
    unknown_ = unknown_ || other.unknown_ || ranges_.size() + other.ranges_.size() > kMostRanges;
    if (!unknown_) ranges_.append(other.ranges_);
  }

  void clear() {
    ranges_.clear();
    unknown_ = false;
  }

  // Whether either writes what the other touches.
  bool conflicts_with(const Footprint& other) const {
    if (is_empty() || other.is_empty()) return false;
    if (unknown_ || other.unknown_) return true;
    return std::ranges::any_of(ranges_, [&](const Range& a) {
      return std::ranges::any_of(other.ranges_, [&](const Range& b) {
        return (a.written || b.written) && a.begin < b.end && b.begin < a.end;
      });
    });
  }

 private:
  // Bounds the cost of comparing.
  static constexpr size_t kMostRanges = 32;

  struct Range {
    uint64_t begin;
    uint64_t end;
    bool written;
  };

  bool is_empty() const { return ranges_.empty() && !unknown_; }

  c10::SmallVector<Range, kMostRanges> ranges_;
  bool unknown_ = false;
};

}  // namespace gpuops::runtime
