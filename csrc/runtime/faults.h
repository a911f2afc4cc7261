// What kernels report of a bad index or value, and which thread gets the error.
//
// On the `vulkan` device that is the thread that ran the op, or one that has read its results.
#pragma once

#include <vector>

#include "vulkan/memory/buffer.h"

namespace gpuops::runtime {

// The thread that wrote a tensor, and how many ops that can fault had been started by then.
using Origin = uint64_t;

Origin origin_here();
// From now on, this thread also gets the faults of the ops that may have led to such a tensor.
void heed(Origin origin);

// It needs the context's mutex.
class Faults {
 public:
  // One op's place to report in.
  struct Use {
    size_t page;
    size_t slot;
    uint64_t serial;
  };

  static const uint64_t kBytes;

  explicit Faults(std::shared_ptr<vulkan::Buffer> records);

  // `message` is a string literal in which each {} stands for the index and then the limit. One
  // without them reports a bad value. Any thread gets the fault unless it `is_personal`.
  Use use(const char* message, bool is_personal);
  // For a replay, which may be in another thread than its capture.
  void use_again(const Use& use);
  vulkan::Span span_of(const Use& use) const;

  // One that a kernel has reported, or is reporting, and that is this thread's to raise.
  std::optional<Use> find() const;
  // IndexError for an index. The device must be idle.
  [[noreturn]] void raise(const Use& use);
  // The device must be idle.
  void forget_harmless_uses();

  std::vector<std::byte> saved() const;
  void restore(const std::vector<std::byte>& saved);

 private:
  bool is_raised(const Use& use) const;
  void note(const Use& use);

  std::shared_ptr<vulkan::Buffer> records_;
  std::vector<const char*> messages_;
  std::vector<Use> open_;  // the earliest of each place, since it was last seen to be clear
};

}  // namespace gpuops::runtime
