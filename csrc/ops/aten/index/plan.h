// How a kernel walks several strided operands together.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdlib>

#include "ops/planning.h"
#include "shaders/index/parameters.h"

namespace gpuops::ops::index {

namespace shader = shaders::index;

// What neighbouring elements need of an operand in order to move as one.
enum class Role : uint8_t {
  Data,      // that they are contiguous in it
  Index,     // that they share its value
  Position,  // either
};

// `N` numbers that are linear in a place, most often addresses in bytes.
template <size_t N>
class Walk {
 public:
  using Numbers = std::array<int64_t, N>;
  using Operands = std::array<shader::Operand, N>;

  explicit Walk(const std::array<Address, N>& starts) : starts_(starts) {}

  void add_axis(int64_t size, const Numbers& strides) {
    if (size != 1) axes_.push_back({size, strides});
  }

  int64_t count() const {
    int64_t count = 1;
    for (const Axis& axis : axes_) count *= axis.size;
    return count;
  }

  // Puts the axes with the shortest strides innermost, and merges those that continue each other.
  void simplify() {
    std::ranges::sort(axes_, {}, &Axis::longest_stride);
    for (size_t d = axes_.size(); d-- > 1;) {
      if (!axes_[d].continues(axes_[d - 1])) continue;
      axes_[d - 1].size *= axes_[d].size;
      axes_.erase(axes_.begin() + d);
    }
  }

  // Makes the elements as wide as the operands allow, up to `widest` bytes, and gives their size.
  int64_t widen(int64_t item_size, const std::array<Role, N>& roles, int64_t widest = 16) {
    if (axes_.empty()) return item_size;
    Axis& inner = axes_.front();
    uint64_t offsets = inner.size * item_size | widest;
    for (size_t i = 0; i < N; ++i) {
      if (roles[i] != Role::Data && inner.strides[i] == 0) continue;
      if (roles[i] == Role::Index || inner.strides[i] != item_size) return item_size;
      offsets |= starts_[i];
      for (size_t d = 1; d < axes_.size(); ++d) offsets |= axes_[d].strides[i];
    }
    const int64_t factor = std::max<int64_t>(widest_access(offsets) / item_size, 1);
    inner.size /= factor;
    for (int64_t& stride : inner.strides) stride *= factor;
    if (inner.size == 1) axes_.erase(axes_.begin());
    return item_size * factor;
  }

  // Covers the walk with boxes of at most `most` places, which is below 2^31, whose ranks and
  // strides a kernel takes.
  template <class Visit>
  void for_boxes(int64_t most, const Visit& visit) const {
    auto cut = std::ranges::find_if(
        axes_, [](const Axis& axis) { return axis.longest_stride() > INT32_MAX; });
    if (cut == axes_.end() && axes_.size() > shader::BOX_DIMS) {
      cut = std::ranges::min_element(axes_, {}, &Axis::size);
    }
    int64_t step = 1;
    if (cut == axes_.end()) {
      if (count() <= most) return visit_whole(visit);
      --cut;
      step = std::max<int64_t>(most / (count() / cut->size), 1);
    }
    for (int64_t first = 0; first < cut->size; first += step) {
      part(cut - axes_.begin(), first, std::min(step, cut->size - first)).for_boxes(most, visit);
    }
  }

 private:
  struct Axis {
    int64_t size;
    Numbers strides;

    int64_t longest_stride() const {
      int64_t longest = 0;
      for (const int64_t stride : strides) longest = std::max(longest, std::abs(stride));
      return longest;
    }
    bool continues(const Axis& inner) const {
      return std::ranges::equal(strides, inner.strides, [&](int64_t own, int64_t inner_stride) {
        return own == inner_stride * inner.size;
      });
    }
  };

  Walk part(size_t d, int64_t first, int64_t size) const {
    Walk part = *this;
    for (size_t i = 0; i < N; ++i) part.starts_[i] += first * axes_[d].strides[i];
    part.axes_[d].size = size;
    if (size == 1) part.axes_.erase(part.axes_.begin() + d);
    return part;
  }

  template <class Visit>
  void visit_whole(const Visit& visit) const {
    shader::Box box{.sizes = {UINT32_MAX, UINT32_MAX, UINT32_MAX}, .count = u32(count())};
    Operands operands{};
    for (size_t d = 0; d + 1 < axes_.size(); ++d) box.sizes[d] = u32(axes_[d].size);
    for (size_t i = 0; i < N; ++i) {
      operands[i].start = starts_[i];
      for (size_t d = 0; d < axes_.size(); ++d) {
        operands[i].strides[d] = static_cast<int>(axes_[d].strides[i]);
      }
    }
    visit(box, operands);
  }

  std::array<Address, N> starts_;
  c10::SmallVector<Axis, 6> axes_;  // from the innermost, once simplified
};

inline uint32_t threads_for(const DeviceInfo& device) {
  return workgroup_size(device, 256, device.tuning.widest_group);
}

}  // namespace gpuops::ops::index
