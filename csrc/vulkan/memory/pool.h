// A caching allocator that carves blocks out of a few large buffers.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>

#include "vulkan/memory/buffer.h"
#include "vulkan/memory/usage.h"

namespace gpuops::vulkan {

class Pool;

// Returns to its pool when destroyed. The pool may hand it out again at once, so the owner keeps
// it until the next user is sure to be ordered after the last.
class Block {
 public:
  Block(Pool& pool, Span span, uint64_t size) : pool_(&pool), span_(std::move(span)), size_(size) {}
  Block(Block&& other) noexcept = default;
  Block& operator=(Block&& other) = delete;
  ~Block();

  const Span& span() const { return span_; }
  // What it takes of the pool.
  uint64_t size() const { return size_; }

 private:
  friend class Pool;

  // Keeps `bytes` for the owner, after a `margin`. A write to the rest is reported at the end.
  void guard(uint64_t margin, uint64_t bytes);
  std::array<std::span<std::byte>, 2> guards() const;

  Pool* pool_;
  Span span_;
  uint64_t size_;
  uint64_t margin_ = 0;
  uint64_t owned_bytes_ = 0;
};

class Pool {
 public:
  using Source = std::function<std::shared_ptr<const Buffer>(uint64_t size)>;
  static constexpr uint64_t kAlignment = 256;

  // Who calls `trim`: the pool itself whenever it grows, or only its owner, as it must if work in
  // flight does not hold the buffers that it uses.
  enum class Trimmer : uint8_t { Pool, Owner };

  explicit Pool(Source source, Trimmer trimmer = Trimmer::Pool)
      : source_(std::move(source)), trimmer_(trimmer) {}

  // With the tuning `guard_blocks`, mapped blocks lie between guard bytes. An `arena` other than 0
  // has buffers of its own, which serve no other and are not trimmed until it is dissolved.
  Block allocate(uint64_t bytes, uint64_t arena = 0);
  void dissolve(uint64_t arena);
  // Between these, the small blocks that an arena got back last are not given out again.
  void begin_rest(uint64_t arena);
  void end_rest(uint64_t arena);
  uint64_t arena_of(uint64_t address);
  // Whether it lies in one of the buffers, and in none of their blocks.
  bool is_free(uint64_t address);
  // Until `arena` is dissolved, notices if the memory at `address` is freed for any other use.
  void watch(uint64_t arena, uint64_t address);
  bool has_lost_memory(uint64_t arena);
  // Drops the buffers that hold no block.
  void trim();
  // The size of those.
  uint64_t idle_bytes();
  // Where a range of device addresses lies, if one of the pool's buffers holds it.
  std::optional<Span> find(uint64_t address, uint64_t bytes);

  Usage allocated() const;  // the blocks
  Usage reserved() const;   // the buffers
  void reset_peaks();
  void reset_totals();

 private:
  friend class Block;

  // Blocks of different kinds share no buffer.
  struct Kind {
    uint64_t arena;
    bool small;

    auto operator<=>(const Kind&) const = default;
  };

  struct Segment {
    std::shared_ptr<const Buffer> buffer;
    Kind kind;
    std::map<uint64_t, uint64_t> gaps;  // offset to size

    bool is_idle() const {
      return kind.arena == 0 && !gaps.empty() && gaps.begin()->second == buffer->size();
    }
  };

  // Ordered so that the first one that fits is the tightest.
  struct Gap {
    Kind kind;
    uint64_t size;
    uint64_t segment;
    uint64_t offset;

    auto operator<=>(const Gap&) const = default;
  };

  struct Watch {
    std::set<uint64_t> addresses;
    bool has_lost_one = false;
  };

  std::optional<Span> carve(uint64_t size, Kind kind);
  Span carve_from_more(uint64_t size, Kind kind, bool alone);
  bool give_idle_segment(uint64_t capacity, Kind kind);
  void set_arena(Segment& segment, uint64_t arena);
  void note_freed(uint64_t address, uint64_t size);
  void release(const Span& span, uint64_t size);
  void merge_gap(const Gap& gap);
  void add_gap(Segment& segment, uint64_t offset, uint64_t size);
  void remove_gap(Segment& segment, uint64_t offset, uint64_t size);

  Source source_;
  Trimmer trimmer_;
  mutable std::mutex mutex_;
  Usage allocated_;
  Usage reserved_;
  std::map<uint64_t, Segment> segments_;  // by address
  std::set<Gap> gaps_;
  std::map<uint64_t, Watch> watches_;            // by arena
  std::map<uint64_t, std::deque<Gap>> resting_;  // likewise
};

}  // namespace gpuops::vulkan
