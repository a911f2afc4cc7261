// Records commands, places the barriers between them, and submits. Not thread-safe.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <span>

#include "vulkan/memory/buffer.h"
#include "vulkan/queue/commands.h"
#include "vulkan/queue/pipelines.h"
#include "vulkan/queue/profiler.h"
#include "vulkan/queue/timeline.h"

namespace gpuops::vulkan {

// Dispatches that are encoded once, and then cost the host no more than one command.
struct Sequence {
  std::vector<std::shared_ptr<const Pipelines::Pipeline>> pipelines;  // of each dispatch
  CommandBuffer commands;
};

class Queue {
 public:
  // Names a submission; later ones are larger.
  using Ticket = uint64_t;

  // The submission starts when `timeline` reaches `start`, and then moves it to `start + 1`.
  struct Handshake {
    const Timeline* timeline;
    uint64_t start;
  };

  // `reclaim` frees whatever is cached.
  Queue(const Device& device, std::function<void()> reclaim);

  // Runs `step`, and if memory runs out, once more after reclaiming some.
  template <class Step>
  auto retrying(const Step& step) {
    try {
      return step();
    } catch (const OutOfMemory&) {
      reclaim_();
      return step();
    }
  }

  // Declares that the submission being recorded touches `buffer`, and keeps it alive until then.
  void use(const std::shared_ptr<const Buffer>& buffer);

  // Uploads, fills and writes may overlap each other, and so may downloads. Any other command
  // waits for all earlier ones, except a dispatch that is `independent` of those since the
  // last barrier.
  void upload(const Span& from, const Span& to, uint64_t bytes);
  void fill(const Span& to, uint64_t bytes, uint32_t word);
  // A few words, which the command itself carries.
  void write(const Span& to, std::span<const std::byte> bytes);
  void download(const Span& from, const Span& to, uint64_t bytes);
  void dispatch(const Specialization& kernel, std::span<const std::byte> push, uint64_t groups,
                bool independent, const std::shared_ptr<const Textures>& textures = {});
  // Kernels that are expected together are compiled side by side.
  void expect(const Specialization& kernel) { pipelines_.expect(kernel); }
  std::shared_ptr<const Sequence> encode(std::span<const Dispatch> dispatches);
  // A profile does not see its kernels.
  void run(const std::shared_ptr<const Sequence>& sequence);
  // Makes new textures ready for kernels.
  void prepare(const std::shared_ptr<const Textures>& textures);
  void stamp(const std::shared_ptr<const Timestamp>& timestamp);
  // Keeps the next transfer from overlapping the earlier ones.
  void separate() {
    if (phase_ == Phase::Upload || phase_ == Phase::Download) phase_ = Phase::Separated;
  }

  bool is_recording() const { return recording_ != nullptr; }
  Ticket submit(const Handshake* handshake = nullptr);
  // Forgets what was recorded since the last submission.
  void discard();

  // After the device is lost, releases what the submissions held: none of them is running.
  void abandon();

  Ticket submitted() const { return submitted_; }
  // The last submission that is known to have completed.
  Ticket retired() const { return submitted_ - in_flight_.size(); }
  void wait(Ticket ticket);
  void wait_idle() { wait(submitted_); }
  // Releases what the completed submissions held.
  void retire_completed();

  // Blocks until the memory is bound.
  void bind_sparse(const VkSparseBufferMemoryBindInfo& binds);

 private:
  enum class Phase : uint8_t { Start, Upload, Dispatch, Download, Separated };

  struct Batch {
    explicit Batch(const Device& device)
        : commands(device, VK_COMMAND_BUFFER_LEVEL_PRIMARY), stopwatch(device) {}

    CommandBuffer commands;
    std::vector<std::shared_ptr<const Buffer>> buffers;
    std::vector<std::shared_ptr<const void>> objects;  // the others that its commands use
    Stopwatch stopwatch;
    Ticket ticket = 0;
  };

  Batch& recording();
  void begin_recording();
  void end_recording();
  const std::shared_ptr<const Pipelines::Pipeline>& pipeline_of(const Specialization& kernel);
  VkCommandBuffer enter(Phase phase, bool may_overlap);
  void copy(const Span& from, const Span& to, uint64_t bytes, Phase phase);
  void transfer_ownership(const Buffer& buffer, bool acquire);
  void recycle(std::unique_ptr<Batch> batch);
  void retire(Ticket completed);

  const Device& device_;
  std::function<void()> reclaim_;
  VkQueue handle_ = VK_NULL_HANDLE;
  Pipelines pipelines_;
  Timeline progress_;
  Timeline bindings_;
  HostClock clock_;
  Ticket submitted_ = 0;
  uint64_t bindings_submitted_ = 0;
  Phase phase_ = Phase::Start;
  std::unique_ptr<Batch> recording_;
  std::deque<std::unique_ptr<Batch>> in_flight_;
  std::vector<std::unique_ptr<Batch>> idle_;
};

// Makes one mistake for each kind of check that GPUOPS_VALIDATE turned on.
void provoke_validation(const Device& device, Queue& queue);

}  // namespace gpuops::vulkan
