#include "vulkan/pool.h"

#include <algorithm>

#include "vulkan/arithmetic.h"
#include "vulkan/counters.h"
#include "vulkan/instance.h"
#include "vulkan/settings.h"

namespace gpuops::vulkan {
namespace {

// Small blocks have segments of their own, so that one of them never pins a large buffer.
constexpr uint64_t kSmallBlock = kMiB;
constexpr uint64_t kSmallSegment = 2 * kMiB;
// Only 4096 live allocations are guaranteed, so middling blocks share segments too.
constexpr uint64_t kLeastLargeSegment = 8 * kMiB;
constexpr std::byte kGuard{0xA5};

bool is_intact(std::span<const std::byte> guard) {
  return std::ranges::all_of(guard, [](std::byte byte) { return byte == kGuard; });
}

}  // namespace

Block::~Block() {
  if (!span_.buffer) return;
  if (margin_ > 0 && !std::ranges::all_of(guards(), is_intact)) {
    report("something wrote outside a block of " + std::to_string(owned_bytes_) + " bytes");
  }
  span_.offset -= margin_;
  pool_->release(span_, size_);
}

void Block::guard(uint64_t margin, uint64_t bytes) {
  margin_ = margin;
  owned_bytes_ = bytes;
  span_.offset += margin;
  for (const auto side : guards()) std::ranges::fill(side, kGuard);
}

std::array<std::span<std::byte>, 2> Block::guards() const {
  const std::span whole(span_.mapped() - margin_, size_);
  return {whole.first(margin_), whole.subspan(margin_ + owned_bytes_)};
}

Block Pool::allocate(uint64_t bytes) {
  const uint64_t margin = tuned("guard_blocks", 0) != 0 ? kAlignment : 0;
  const uint64_t size = round_up(std::max<uint64_t>(bytes, 1), kAlignment) + 2 * margin;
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
  Block block(*this, std::move(*span), size);
  if (margin > 0 && block.span().buffer->mapped() != nullptr) block.guard(margin, bytes);
  return block;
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
