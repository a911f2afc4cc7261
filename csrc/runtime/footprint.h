// The memory that some dispatches read and write, to tell which of them depend on each other.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdint>

namespace gpuops::runtime {

struct Range {
  uint64_t first;
  uint64_t bytes;

  bool operator==(const Range&) const = default;
  bool avoids(Range other) const {
    return first + bytes <= other.first || other.first + other.bytes <= first;
  }
};

class Footprint {
 public:
  // It conflicts with any other that is not empty.
  static Footprint exclusive() {
    Footprint footprint;
    footprint.exclusive_ = true;
    return footprint;
  }

  void add(Range range, bool written) {
    overflowed_ = overflowed_ || uses_.size() == kMostRanges;
    if (!overflowed_) uses_.push_back({range, written});
  }

  void add(const Footprint& other) {
    exclusive_ = exclusive_ || other.exclusive_;
    overflowed_ = overflowed_ || other.overflowed_;
    for (const auto& [range, written] : other.uses_) add(range, written);
  }

  bool may_touch(Range range) const {
    return overflowed_ ||
           std::ranges::any_of(uses_, [&](const Use& use) { return !use.range.avoids(range); });
  }

  // Whether either writes what the other touches.
  bool conflicts_with(const Footprint& other) const {
    if (is_empty() || other.is_empty()) return false;
    if (exclusive_ || overflowed_ || other.exclusive_ || other.overflowed_) return true;
    return std::ranges::any_of(uses_, [&](const Use& a) {
      return std::ranges::any_of(other.uses_, [&](const Use& b) {
        return (a.written || b.written) && !a.range.avoids(b.range);
      });
    });
  }

  // For what the ops since the last barrier touch: whether `next` can join them. If it cannot, or
  // does not want to, a barrier comes first, and this starts afresh.
  bool admit(const Footprint& next, bool wanted) {
    if (wanted && !conflicts_with(next)) return true;
    uses_.clear();
    exclusive_ = overflowed_ = false;
    return false;
  }

 private:
  // Bounds the cost of comparing.
  static constexpr size_t kMostRanges = 48;

  struct Use {
    Range range;
    bool written;
  };

  bool is_empty() const { return uses_.empty() && !exclusive_ && !overflowed_; }

  c10::SmallVector<Use, 12> uses_;
  bool exclusive_ = false;
  bool overflowed_ = false;
};

}  // namespace gpuops::runtime
