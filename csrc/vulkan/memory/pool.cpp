#include "vulkan/memory/pool.h"

#include <algorithm>
#include <vector>

#include "vulkan/arithmetic.h"
#include "vulkan/counters.h"
#include "vulkan/device/instance.h"
#include "vulkan/settings.h"

namespace gpuops::vulkan {
namespace {

// Small blocks have segments of their own, so that one of them never pins a large buffer.
constexpr uint64_t kSmallBlock = kMiB;
constexpr uint64_t kSmallSegment = 2 * kMiB;
// Only 4096 live allocations are guaranteed, so middling blocks share segments too.
constexpr uint64_t kLeastLargeSegment = 8 * kMiB;
constexpr uint64_t kMostSharedSegment = 64 * kMiB;
constexpr uint64_t kLargestResting = 256 * kKiB;
constexpr size_t kMostResting = 24;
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

Block Pool::allocate(uint64_t bytes, uint64_t arena) {
  const uint64_t margin = tuned("guard_blocks", 0) != 0 ? kAlignment : 0;
  const uint64_t size = round_up(std::max<uint64_t>(bytes, 1), kAlignment) + 2 * margin;
  // The validation layer knows only where buffers end, so for it each block is a buffer.
  const bool alone = validation() == Validation::Addresses;
  const Kind kind{arena, size <= kSmallBlock && !alone};
  std::optional<Span> span = alone ? std::nullopt : carve(size, kind);
  Block block(*this, span ? std::move(*span) : carve_from_more(size, kind, alone), size);
  counters.allocated.add(size);
  if (margin > 0 && block.span().buffer->mapped() != nullptr) block.guard(margin, bytes);
  return block;
}

Span Pool::carve_from_more(uint64_t size, Kind kind, bool alone) {
  // What is left at a segment's end is often lost, so a large pool has fewer ends.
  const uint64_t shared = std::clamp(std::bit_floor(reserved().all.bytes.current / 32),
                                     kLeastLargeSegment, kMostSharedSegment);
  const uint64_t least = kind.small           ? kSmallSegment
                         : size <= shared / 2 ? shared
                                              : kLeastLargeSegment;
  const uint64_t capacity = alone ? size : std::max(least, round_up(size, kSmallSegment));
  if (!alone && kind.arena != 0 && give_idle_segment(capacity, kind)) {
    if (auto span = carve(size, kind)) return std::move(*span);
  }
  // Idle segments have just proved too small. Dropping them keeps the cache near the peak use.
  if (!kind.small && trimmer_ == Trimmer::Pool) trim();
  Span span{.buffer = source_(capacity)};
  counters.reserved.add(capacity);
  const std::scoped_lock lock(mutex_);
  reserved_.add(capacity, kind.small);
  allocated_.add(size, kind.small);
  Segment& segment = segments_[span.address()] = {.buffer = span.buffer, .kind = kind};
  add_gap(segment, size, capacity - size);
  return span;
}

void Pool::add_gap(Segment& segment, uint64_t offset, uint64_t size) {
  if (size == 0) return;
  segment.gaps.emplace(offset, size);
  gaps_.insert({segment.kind, size, segment.buffer->address(), offset});
}

void Pool::remove_gap(Segment& segment, uint64_t offset, uint64_t size) {
  segment.gaps.erase(offset);
  gaps_.erase({segment.kind, size, segment.buffer->address(), offset});
}

std::optional<Span> Pool::carve(uint64_t size, Kind kind) {
  const std::scoped_lock lock(mutex_);
  const auto found = gaps_.lower_bound({kind, size, 0, 0});
  if (found == gaps_.end() || found->kind != kind) return std::nullopt;
  const Gap gap = *found;
  Segment& segment = segments_.at(gap.segment);
  remove_gap(segment, gap.offset, gap.size);
  add_gap(segment, gap.offset + size, gap.size - size);
  allocated_.add(size, kind.small);
  return Span{.buffer = segment.buffer, .offset = gap.offset};
}

void Pool::release(const Span& span, uint64_t size) {
  counters.allocated.remove(size);
  const std::scoped_lock lock(mutex_);
  Segment& segment = segments_.at(span.buffer->address());
  allocated_.remove(size, segment.kind.small);
  if (segment.kind.arena == 0) note_freed(span.address(), size);
  const Gap gap{segment.kind, size, span.buffer->address(), span.offset};
  const auto resting = resting_.find(segment.kind.arena);
  if (resting == resting_.end() || size > kLargestResting) {
    merge_gap(gap);
    return;
  }
  std::deque<Gap>& gaps = resting->second;
  gaps.push_back(gap);
  if (gaps.size() <= kMostResting) return;
  merge_gap(gaps.front());
  gaps.pop_front();
}

void Pool::begin_rest(uint64_t arena) {
  const std::scoped_lock lock(mutex_);
  resting_.try_emplace(arena);
}

void Pool::end_rest(uint64_t arena) {
  const std::scoped_lock lock(mutex_);
  for (const Gap& gap : resting_[arena]) merge_gap(gap);
  resting_.erase(arena);
}

void Pool::merge_gap(const Gap& gap) {
  Segment& segment = segments_.at(gap.segment);
  uint64_t start = gap.offset;
  uint64_t end = start + gap.size;
  auto next = segment.gaps.lower_bound(start);
  if (next != segment.gaps.begin() && std::prev(next)->first + std::prev(next)->second == start) {
    start = std::prev(next)->first;
    remove_gap(segment, start, gap.offset - start);
  }
  if (next != segment.gaps.end() && next->first == end) {
    end += next->second;
    remove_gap(segment, next->first, next->second);
  }
  add_gap(segment, start, end - start);
}

// So that arenas which come and go take no new buffers.
bool Pool::give_idle_segment(uint64_t capacity, Kind kind) {
  const std::scoped_lock lock(mutex_);
  const Kind common{0, kind.small};
  for (auto gap = gaps_.lower_bound({common, capacity, 0, 0});
       gap != gaps_.end() && gap->kind == common && gap->size == capacity; ++gap) {
    Segment& segment = segments_.at(gap->segment);
    if (segment.buffer->size() != capacity) continue;
    set_arena(segment, kind.arena);
    return true;
  }
  return false;
}

void Pool::set_arena(Segment& segment, uint64_t arena) {
  const auto gaps = segment.gaps;
  for (const auto& [offset, size] : gaps) remove_gap(segment, offset, size);
  segment.kind.arena = arena;
  for (const auto& [offset, size] : gaps) add_gap(segment, offset, size);
}

void Pool::dissolve(uint64_t arena) {
  end_rest(arena);
  const std::scoped_lock lock(mutex_);
  watches_.erase(arena);
  for (auto& [address, segment] : segments_) {
    if (segment.kind.arena != arena) continue;
    set_arena(segment, 0);
    for (const auto& [offset, size] : segment.gaps) note_freed(address + offset, size);
  }
}

uint64_t Pool::arena_of(uint64_t address) {
  const std::scoped_lock lock(mutex_);
  const auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return 0;
  const auto& [start, segment] = *std::prev(after);
  return address - start < segment.buffer->size() ? segment.kind.arena : 0;
}

bool Pool::is_free(uint64_t address) {
  const std::scoped_lock lock(mutex_);
  const auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return false;
  const auto& [start, segment] = *std::prev(after);
  const auto next = segment.gaps.upper_bound(address - start);
  return next != segment.gaps.begin() &&
         address - start - std::prev(next)->first < std::prev(next)->second;
}

void Pool::watch(uint64_t arena, uint64_t address) {
  const std::scoped_lock lock(mutex_);
  watches_[arena].addresses.insert(address);
}

bool Pool::has_lost_memory(uint64_t arena) {
  const std::scoped_lock lock(mutex_);
  const auto found = watches_.find(arena);
  return found != watches_.end() && found->second.has_lost_one;
}

void Pool::note_freed(uint64_t address, uint64_t size) {
  for (auto& [arena, watch] : watches_) {
    const auto next = watch.addresses.lower_bound(address);
    if (next != watch.addresses.end() && *next < address + size) watch.has_lost_one = true;
  }
}

void Pool::trim() {
  std::vector<std::shared_ptr<const Buffer>> idle;  // destroyed outside the lock, as that may block
  const std::scoped_lock lock(mutex_);
  for (auto next = segments_.begin(); next != segments_.end();) {
    const auto entry = next++;
    Segment& segment = entry->second;
    const uint64_t capacity = segment.buffer->size();
    if (!segment.is_idle()) continue;
    counters.reserved.remove(capacity);
    reserved_.remove(capacity, segment.kind.small);
    remove_gap(segment, 0, capacity);
    idle.push_back(std::move(segment.buffer));
    segments_.erase(entry);
  }
}

uint64_t Pool::idle_bytes() {
  const std::scoped_lock lock(mutex_);
  uint64_t bytes = 0;
  for (const auto& [address, segment] : segments_)
    bytes += segment.is_idle() ? segment.buffer->size() : 0;
  return bytes;
}

std::optional<Span> Pool::find(uint64_t address, uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return std::nullopt;
  const auto& [start, segment] = *std::prev(after);
  if (address - start + bytes > segment.buffer->size()) return std::nullopt;
  return Span{.buffer = segment.buffer, .offset = address - start};
}

Usage Pool::allocated() const {
  const std::scoped_lock lock(mutex_);
  return allocated_;
}

Usage Pool::reserved() const {
  const std::scoped_lock lock(mutex_);
  return reserved_;
}

void Pool::reset_peaks() {
  const std::scoped_lock lock(mutex_);
  for (Usage* usage : {&allocated_, &reserved_}) {
    for (Tally* tally : usage->tallies()) tally->peak = tally->current;
  }
}

void Pool::reset_totals() {
  const std::scoped_lock lock(mutex_);
  for (Usage* usage : {&allocated_, &reserved_}) {
    for (Tally* tally : usage->tallies()) tally->added = tally->removed = 0;
  }
}

}  // namespace gpuops::vulkan
