// A caching allocator that carves blocks out of a few large buffers.
#pragma once

#include <array>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "vulkan/buffer.h"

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

  explicit Pool(Source source) : source_(std::move(source)) {}

  // With the tuning `guard_blocks`, mapped blocks lie between guard bytes.
  Block allocate(uint64_t bytes);
  // Drops the buffers that hold no block.
  void trim();

 private:
  friend class Block;

  struct Segment {
    std::shared_ptr<const Buffer> buffer;
    bool small;
    std::map<uint64_t, uint64_t> gaps;  // offset to size
  };

  std::optional<Span> carve(uint64_t size, bool small);
  void release(const Span& span, uint64_t size);

  Source source_;
  std::mutex mutex_;
  std::list<Segment> segments_;
};

}  // namespace gpuops::vulkan
