// The link of the `vulkan` torch device. Its ops are recorded one after another into the queue,
// which is submitted once enough has gathered, or when the host wants a result.
#pragma once

#include <atomic>
#include <deque>

#include "runtime/footprint.h"
#include "runtime/link.h"
#include "vulkan/queue/queue.h"

namespace gpuops::runtime {

class Graph;

// All but `pool`, `allocate` and the sizes of its memory need the context's mutex.
class Stream final : public Link {
 public:
  using Ticket = vulkan::Queue::Ticket;

  // Brackets commands that are recorded without a Launch, or in the middle of another's.
  class Op {
   public:
    explicit Op(Stream& stream) : stream_(stream), is_inner_(stream.in_op_) { stream.begin(); }
    ~Op() {
      if (!is_inner_) stream_.end(false);
    }
    Op(const Op&) = delete;
    Op& operator=(const Op&) = delete;

   private:
    Stream& stream_;
    bool is_inner_;
  };

  explicit Stream(Context& context);

  void begin() override;
  void end(bool failed) override;
  Reach reach(const View& view) override;
  std::optional<vulkan::Span> locate(const View& view) override;
  vulkan::Span stage(const Boxes& boxes, Scope& scope) override;
  int64_t staging_budget() const override { return INT64_MAX; }
  void submit(Scope /*scope*/) override { pause(); }
  void trim() override;

  // From the pool, or from the graph that this thread is capturing.
  vulkan::Block allocate(uint64_t bytes);

  void count_command() { ++commands_; }
  // Whether so much work should be submitted before any more.
  bool fills_submission(double load, double traffic);
  // Submits if enough has gathered, with this much more. A load is a share of one submission's
  // budget, and traffic is in bytes.
  void pause(double load = 0, int64_t traffic = 0);

  // Throws if the device is lost, or if some earlier ops never ran.
  void check() const;
  // Submits what has been recorded.
  void flush();
  // Can be interrupted.
  void wait(Ticket ticket);
  // Keeps mapped memory until the commands recorded so far have completed.
  void hold(std::shared_ptr<const void> owner, uint64_t bytes);
  // Waits until the blocks that are held take at most so many bytes.
  void release_held(uint64_t most_bytes);

  uint64_t total_bytes() const;
  // Growing past this raises, since many drivers would go on in system memory without a word.
  uint64_t most_reserved() const;
  // How much the pool may still grow.
  uint64_t room() const;

  // The share of the total that the pool may reserve.
  std::atomic<double> memory_fraction{1};
  // Of tensors and scratch. Commands run in order, so a freed block can be used again at once.
  vulkan::Pool pool;
  // What the ops since the last barrier touch.
  Footprint unordered;
  // The graphs that have been captured and have not run, oldest first.
  std::vector<std::weak_ptr<Graph>> graphs_not_run;

 private:
  struct Held {
    Ticket ticket;
    std::shared_ptr<const void> owner;
    uint64_t bytes;
  };

  std::shared_ptr<const vulkan::Buffer> grow(uint64_t bytes);
  bool holds_too_much(uint64_t more_bytes);

  Context& context_;
  bool recording_ = false;
  bool in_op_ = false;
  int64_t commands_ = 0;
  double load_ = 0;
  double traffic_ = 0;
  std::deque<Held> held_;
  uint64_t held_bytes_ = 0;
  uint64_t need_at_last_trim_ = 0;
  uint64_t leeway_ = 0;
  std::string failure_;  // of a submission, whose ops then never ran
};

}  // namespace gpuops::runtime
