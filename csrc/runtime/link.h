// How the memory of one torch device reaches a Vulkan device.
#pragma once

#include <cmath>
#include <functional>
#include <vector>

#include "runtime/view.h"
#include "vulkan/memory/pool.h"

namespace gpuops::runtime {

class Context;

// What some bindings hold, and what remains to be done for them, in this order.
struct Scope {
  std::vector<std::shared_ptr<const vulkan::Buffer>> buffers;
  std::vector<vulkan::Block> blocks;
  std::vector<std::function<void()>> after_kernels;     // record copies out of device memory
  std::vector<std::function<void()>> after_submission;  // copy into the tensors

  // Holds a block, and returns where it lies.
  vulkan::Span hold(vulkan::Block block);
  // Takes all that `other` has, and leaves it empty.
  void absorb(Scope& other);
};

enum class Reach : uint8_t {
  InPlace,   // kernels already have an address for it
  Imported,  // a window of it can be given one for this call
  Staged,    // it must be copied
};

class Link {
 public:
  virtual ~Link() = default;

  // Bracket one op. `end` returns when the results are ordered for torch; it must not throw if
  // `failed`.
  virtual void begin() {}
  virtual void end(bool failed) = 0;

  virtual Reach reach(const View& view) = 0;
  // The view's own memory, if kernels can address it.
  virtual std::optional<vulkan::Span> locate(const View& view) = 0;
  // Memory that holds the boxes end to end, filled and written back as their access demands.
  virtual vulkan::Span stage(const Boxes& boxes, Scope& scope) = 0;
  // The most that one submission should stage.
  virtual int64_t staging_budget() const = 0;
  // Limits a submission's work where its tensors are slow to reach.
  virtual double most_flops() const { return HUGE_VAL; }

  // Submits what the queue has recorded, and finishes `scope` in order with it.
  virtual void submit(Scope scope) = 0;

  // Releases cached memory. The queue is idle.
  virtual void trim() {}
  // Releases what torch itself has cached on the device, when memory has run out.
  virtual void trim_torch() {}
};

// Helpers for implementing `stage`.

// Counts the traffic, and returns the bytes that the boxes hold.
int64_t count_staged(const Boxes& boxes);
// Kernels split a row at 16-byte boundaries, so a copy at this offset sums in the same order.
int64_t staging_offset(const Boxes& boxes);

using Copy = std::function<void(const View& to, const View& from)>;
void gather(const Boxes& boxes, std::byte* packed, const Copy& copy);
void scatter(const Boxes& boxes, std::byte* packed, const Copy& copy);
// A bit copy by torch: threaded on the CPU, on the current stream for CUDA.
void copy_with_torch(const View& to, const View& from, c10::Device device);

}  // namespace gpuops::runtime
