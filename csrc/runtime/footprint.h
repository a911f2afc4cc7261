// The memory that some dispatches read and write, to tell which of them depend on each other.
#pragma once

#include <c10/util/FunctionRef.h>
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

using Addresses = c10::SmallVector<uint64_t, 16>;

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

  bool may_write(Range range) const {
    return overflowed_ || std::ranges::any_of(uses_, [&](const Use& use) {
             return use.written && !use.range.avoids(range);
           });
  }

  bool may_write_into(const Footprint& other) const {
    return exclusive_ || other.exclusive_ || other.overflowed_ ||
           std::ranges::any_of(other.uses_, [&](const Use& use) { return may_write(use.range); });
  }

  bool writes_any(c10::function_ref<bool(Range)> is_wanted) const {
    return std::ranges::any_of(uses_,
                               [&](const Use& use) { return use.written && is_wanted(use.range); });
  }

  // The part that one of an op's dispatches uses: the ranges that hold these addresses.
  Footprint narrowed(const Addresses& reads, const Addresses& writes) const {
    if (overflowed_) return *this;
    Footprint part;
    for (const Use& use : uses_) {
      const auto is_inside = [&](uint64_t address) { return !use.range.avoids({address, 1}); };
      const bool written = std::ranges::any_of(writes, is_inside);
      if (written || std::ranges::any_of(reads, is_inside)) part.add(use.range, written);
    }
    return part;
  }

  // Reads what `maker` does, in place of what that writes.
  void bypass(const Footprint& maker) {
    const auto is_made = [&](const Use& use) { return maker.may_write(use.range); };
    uses_.erase(std::remove_if(uses_.begin(), uses_.end(), is_made), uses_.end());
    for (const Use& use : maker.uses_) {
      if (!is_made(use)) add(use.range, false);
    }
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
