#include "vulkan/pool.h"

#include <algorithm>

#include "vulkan/arithmetic.h"
#include "vulkan/counters.h"
#include "vulkan/instance.h"

namespace gpuops::vulkan {
namespace {

// Small blocks have segments of their own, so that one of them never pins a large buffer.
constexpr uint64_t kSmallBlock = kMiB;
constexpr uint64_t kSmallSegment = 2 * kMiB;
// Only 4096 live allocations are guaranteed, so middling blocks share segments too.
constexpr uint64_t kLeastLargeSegment = 8 * kMiB;

}  // namespace

Block::~Block() {
  if (span_.buffer) pool_->release(span_, size_);
}

Block Pool::allocate(uint64_t bytes) {
  const uint64_t size = round_up(std::max<uint64_t>(bytes, 1), kAlignment);
  // The validation layer knows only where buffers end, so for it each block is a buffer.
  const bool alone = validation() == Validation::Addresses;
  const bool small = size <= kSmallBlock && !alone;
  std::optional<Span> span = alone ? std::nullopt : carve(size, small);
  if (!span) {
    // Idle segments have just proved too small. Dropping them keeps the cache near the peak use.
    if (!small) trim();
    const uint64_t least = small ? kSmallSegment : kLeastLargeSegment;
    const uint64_t capacity = alone ? size : std::max(least, round_up(size, kSmallSegment));
    Segment segment{.buffer = source_(capacity), .small = small};
    if (capacity > size) segment.gaps[size] = capacity - size;
    span = Span{.buffer = segment.buffer};
    counters.reserved.add(capacity);
    const std::scoped_lock lock(mutex_);
    segments_.push_back(std::move(segment));
  }
  counters.allocated.add(size);
  return {*this, std::move(*span), size};
}

std::optional<Span> Pool::carve(uint64_t size, bool small) {
  const std::scoped_lock lock(mutex_);
  Segment* best = nullptr;
  uint64_t best_offset = 0;
  uint64_t best_size = UINT64_MAX;
  for (Segment& segment : segments_) {
    if (segment.small != small) continue;
    for (const auto& [offset, gap] : segment.gaps) {
      if (gap < size || gap >= best_size) continue;
      best = &segment;
      best_offset = offset;
      best_size = gap;
    }
  }
  if (best == nullptr) return std::nullopt;
  best->gaps.erase(best_offset);
  if (best_size > size) best->gaps[best_offset + size] = best_size - size;
  return Span{.buffer = best->buffer, .offset = best_offset};
}

void Pool::release(const Span& span, uint64_t size) {
  counters.allocated.remove(size);
  const std::scoped_lock lock(mutex_);
  auto& gaps = std::ranges::find(segments_, span.buffer, &Segment::buffer)->gaps;
  const auto merge_with_next = [&](auto gap) {
    const auto next = std::next(gap);
    if (next == gaps.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps.erase(next);
  };
  const auto gap = gaps.emplace(span.offset, size).first;
  merge_with_next(gap);
  if (gap != gaps.begin()) merge_with_next(std::prev(gap));
}

void Pool::trim() {
  std::list<Segment> idle;  // destroyed outside the lock: freeing a buffer may block
  const std::scoped_lock lock(mutex_);
  for (auto next = segments_.begin(); next != segments_.end();) {
    const auto segment = next++;
    if (segment->gaps.empty() || segment->gaps.begin()->second != segment->buffer->size()) continue;
    counters.reserved.remove(segment->buffer->size());
    idle.splice(idle.end(), segments_, segment);
  }
}

}  // namespace gpuops::vulkan
