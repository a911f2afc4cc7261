#include "runtime/stream.h"

#include <c10/core/Allocator.h>

#include "runtime/context.h"
#include "runtime/graph.h"
#include "runtime/interrupt.h"
#include "vulkan/arithmetic.h"
#include "vulkan/device/speed.h"
#include "vulkan/settings.h"

namespace gpuops::runtime {
namespace {

// Few enough that the GPU starts soon, and enough that submitting costs an op little.
constexpr int64_t kCommandsPerSubmission = 64;
// While the GPU has other submissions waiting, longer ones spare it the gaps between them.
constexpr int64_t kCommandsWhileBusy = 512;
// The next op may add a whole budget to this.
constexpr double kMostLoad = 0.25;
// An idle GPU starts on this much traffic at once, since that outlasts the cost of submitting.
constexpr double kEagerBytes = 128 * kMiB;
// How far the host may run ahead, which is also how long Ctrl-C or an exit may have to wait.
constexpr uint64_t kMostInFlight = 64;
// What the pool may always keep beyond its need.
constexpr uint64_t kLeastCache = 32 * kMiB;

}  // namespace

Stream::Stream(Context& context)
    : pool([this](uint64_t bytes) { return grow(bytes); }, vulkan::Pool::Trimmer::Owner),
      context_(context) {}

uint64_t Stream::total_bytes() const {
  return vulkan::tuned("memory_bytes", static_cast<int64_t>(context_.info().memory_bytes));
}

uint64_t Stream::most_reserved() const {
  return static_cast<uint64_t>(static_cast<double>(total_bytes()) * memory_fraction);
}

uint64_t Stream::room() const {
  const uint64_t most = most_reserved();
  return most - std::min(most, pool.reserved().all.bytes.current);
}

// Sizes that keep changing leave idle buffers behind. Dropping them takes a wait, so a loop that
// keeps needing more than this allows is given more.
bool Stream::holds_too_much(uint64_t more_bytes) {
  const vulkan::Tally allocated = pool.allocated().all.bytes;
  const uint64_t need = std::max(allocated.peak, allocated.current + more_bytes);
  const uint64_t ample = need + need / 8 + kLeastCache + leeway_;
  if (pool.reserved().all.bytes.current + more_bytes <= ample || pool.idle_bytes() < more_bytes / 2)
    return false;
  leeway_ =
      std::exchange(need_at_last_trim_, need) == need ? std::max(leeway_ * 3 / 2, need / 32) : 0;
  return true;
}

std::shared_ptr<const vulkan::Buffer> Stream::grow(uint64_t bytes) {
  const auto lock = lock_device(context_.mutex);
  if (bytes > room()) {
    context_.empty_cache();
  } else if (holds_too_much(bytes)) {
    context_.wait_idle();
    trim();
  }
  if (bytes > room()) {
    using c10::CachingAllocator::format_size;
    TORCH_CHECK_WITH(OutOfMemoryError, memory_fraction < 1, "gpuops: out of device memory");
    TORCH_CHECK_WITH(OutOfMemoryError, false, "gpuops: set_per_process_memory_fraction(",
                     memory_fraction.load(), ") limits this process to ",
                     format_size(most_reserved()), ", which leaves ", format_size(room()),
                     " where ", format_size(bytes),
                     " are needed. Raise the fraction, or free some tensors");
  }
  return context_.allocate(bytes, vulkan::Placement::Video);
}

void Stream::check() const {
  context_.device.check(VK_SUCCESS, "an op");
  TORCH_CHECK(failure_.empty(), failure_);
}

void Stream::begin() {
  check();
  const Ticket submitted = context_.queue.submitted();
  if (submitted > kMostInFlight) wait(submitted - kMostInFlight);
  context_.queue.separate();
  recording_ = in_op_ = true;
}

// What a failed op has recorded stays, among the commands of earlier ops. It writes only memory
// that was that op's to write.
void Stream::end(bool /*failed*/) {
  in_op_ = false;
  recording_ = context_.queue.is_recording();
}

Reach Stream::reach(const View& /*view*/) {
  return Reach::InPlace;
}

std::optional<vulkan::Span> Stream::locate(const View& view) {
  return vulkan::Span{.offset = reinterpret_cast<uintptr_t>(view.data)};
}

vulkan::Span Stream::stage(const Boxes& /*boxes*/, Scope& /*scope*/) {
  TORCH_CHECK(false,
              "gpuops: a tensor's address is not a multiple of its element size; make it with "
              "torch.empty and copy the bytes in");
}

vulkan::Block Stream::allocate(uint64_t bytes) {
  Graph* graph = Graph::capturing_on(context_);
  return graph != nullptr ? graph->allocate(bytes) : pool.allocate(bytes);
}

bool Stream::fills_submission(double load, double traffic) {
  const double flops = traffic * vulkan::kFlopsPerByte;
  return std::max(load, flops / context_.submission_flops(2 * flops / kMostLoad)) >= kMostLoad;
}

void Stream::pause(double load, int64_t traffic) {
  load_ += load;
  traffic_ += static_cast<double>(traffic);
  // What comes next may be given the memory of this scratch.
  context_.queue.separate();
  const bool is_full = fills_submission(load_, traffic_);
  if (commands_ >= kCommandsPerSubmission) context_.queue.retire_completed();
  const Ticket in_flight = context_.queue.submitted() - context_.queue.retired();
  const int64_t most_commands = in_flight > 1 ? kCommandsWhileBusy : kCommandsPerSubmission;
  if (is_full || (in_flight == 0 && traffic_ >= kEagerBytes) ||
      commands_ >= vulkan::tuned("stream.commands", most_commands)) {
    flush();
  }
}

void Stream::flush() {
  if (!recording_) return;
  try {
    context_.queue.submit();
  } catch (const std::exception& error) {
    context_.queue.discard();
    const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
    failure_ = c10::str(
        "gpuops: some ops on the vulkan device never ran, so its tensors cannot be "
        "used any more; restart the program. Their submission failed with: ",
        from_torch != nullptr ? from_torch->msg() : error.what());
  }
  recording_ = in_op_ && failure_.empty();
  commands_ = 0;
  load_ = traffic_ = 0;
  TORCH_CHECK(failure_.empty(), failure_);
  context_.queue.retire_completed();
  release_held(UINT64_MAX);
}

void Stream::wait(Ticket ticket) {
  vulkan::Queue& queue = context_.queue;
  while (queue.retired() < ticket) {
    queue.wait(queue.retired() + 1);
    if (queue.retired() < ticket) check_interrupt();
  }
  context_.device.check(VK_SUCCESS, "a wait");
}

void Stream::hold(std::shared_ptr<const void> owner, uint64_t bytes) {
  held_.push_back({context_.queue.submitted() + 1, std::move(owner), bytes});
  held_bytes_ += bytes;
}

void Stream::release_held(uint64_t most_bytes) {
  while (!held_.empty()) {
    const Ticket ticket = held_.front().ticket;
    if (ticket <= context_.queue.retired()) {
      held_bytes_ -= held_.front().bytes;
      held_.pop_front();
    } else if (held_bytes_ <= most_bytes) {
      return;
    } else if (ticket > context_.queue.submitted()) {
      recording_ = true;
      flush();
    } else {
      wait(ticket);
    }
  }
}

void Stream::trim() {
  release_held(UINT64_MAX);
  // Commands that are recorded but not submitted may use buffers that hold no block any more.
  if (commands_ == 0) pool.trim();
}

}  // namespace gpuops::runtime
