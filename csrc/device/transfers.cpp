#include "device/transfers.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>

#include "device/allocator.h"
#include "device/device.h"
#include "runtime/context.h"
#include "runtime/devices.h"
#include "runtime/graph.h"
#include "runtime/interrupt.h"
#include "runtime/resident_ranges.h"
#include "vulkan/arithmetic.h"

namespace gpuops::device {
namespace {

using runtime::Context;
using vulkan::Span;

// In an upload, the host fills one piece while the bus carries another.
constexpr uint64_t kPieceBytes = 16 * kMiB;
constexpr uint64_t kMostStagedBytes = 4 * kPieceBytes;
// Below this, copying on the host costs less than waiting for the device, or than waking threads.
constexpr uint64_t kLargeBytes = kMiB;

runtime::ResidentRanges& pinned_ranges() {
  static auto* const ranges = new runtime::ResidentRanges;
  return *ranges;
}

class PinnedAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    Context& context = runtime::context_for(current());
    auto* block = new vulkan::Block(context.pinned_pool.allocate(bytes));
    const Span& span = block->span();
    pinned_ranges().add(span.mapped(), {std::max<size_t>(bytes, 1), c10::kCPU, &context, span});
    return {span.mapped(), block, &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // A copy is over, or holds its memory itself, by the time that it returns.
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override {
    return true;
  }
  void empty_cache() override { runtime::empty_cache(); }
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void release(void* handle) {
    if (runtime::in_forked_child()) return;
    const std::unique_ptr<vulkan::Block> block(static_cast<vulkan::Block*>(handle));
    pinned_ranges().remove(block->span().mapped());
  }
};

std::optional<Span> find_pinned(const Context& context, const void* data, size_t bytes) {
  const auto range = bytes >= kLargeBytes ? pinned_ranges().find(data) : std::nullopt;
  return range && range->context == &context ? std::optional(range->span) : std::nullopt;
}

Span find_on_device(Context& context, const void* data, size_t bytes) {
  runtime::Graph::rehearse_owner_of(context, reinterpret_cast<uintptr_t>(data));
  const auto span = context.stream.pool.find(reinterpret_cast<uintptr_t>(data), bytes);
  TORCH_CHECK(span, "gpuops: a vulkan tensor lies outside its device's memory");
  return *span;
}

void copy_on_host(void* to, const void* from, uint64_t bytes) {
  if (bytes < kLargeBytes) {
    std::memcpy(to, from, bytes);
    return;
  }
  const auto view = [&](const void* data) {
    return runtime::View{.data = static_cast<std::byte*>(const_cast<void*>(data)),
                         .sizes = {static_cast<int64_t>(bytes)}};
  };
  runtime::copy_with_torch(view(to), view(from), c10::kCPU);
}

// Records one copy as an op of its own.
void record_copy(Context& context, const Span& to, const Span& from, uint64_t bytes) {
  const runtime::Stream::Op op(context.stream);
  context.queue.upload(from, to, bytes);
  context.stream.count_command();
}

// The copy must be over before the caller gets its pinned memory back, even on Ctrl-C.
void copy_pinned(Context& context, const Span& to, const Span& from, uint64_t bytes) {
  context.wait_idle();
  record_copy(context, to, from, bytes);
  context.wait_idle();
}

// Does not wait, so the result has its values only once a later event has passed.
at::Tensor start_download(const at::Tensor& tensor) {
  runtime::refuse_during_capture("Reading a value on the host");
  TORCH_CHECK(tensor.device().type() == kType && tensor.is_contiguous() && tensor.numel() > 0,
              "_start_download: expected a contiguous vulkan tensor that is not empty");
  const c10::DeviceGuard guard(tensor.device());
  heed_origin(tensor);
  at::Tensor pinned = at::detail::empty_generic(tensor.sizes(), pinned_allocator(),
                                                c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                tensor.scalar_type(), std::nullopt);
  const auto range = pinned_ranges().find(pinned.const_data_ptr());
  TORCH_INTERNAL_ASSERT(range);
  Context& context = *range->context;
  const auto lock = runtime::lock_device(context.mutex);
  record_copy(context, range->span,
              find_on_device(context, tensor.const_data_ptr(), tensor.nbytes()), tensor.nbytes());
  context.stream.hold(std::make_shared<c10::Storage>(pinned.storage()), 0);
  return pinned;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def("_start_download(Tensor tensor) -> Tensor", &start_download);
}

void upload(c10::Device device, void* to, const void* from, size_t bytes, bool may_wait) {
  runtime::refuse_during_capture("A copy from the host");
  Context& context = runtime::context_for(device);
  const auto lock = runtime::lock_device(context.mutex);
  const Span target = find_on_device(context, to, bytes);
  if (const auto pinned = may_wait ? find_pinned(context, from, bytes) : std::nullopt) {
    copy_pinned(context, target, *pinned, bytes);
    return;
  }
  for (uint64_t done = 0; done < bytes; done += kPieceBytes) {
    const uint64_t count = std::min(kPieceBytes, bytes - done);
    context.stream.release_held(kMostStagedBytes);
    vulkan::Block block = context.staging_pool.allocate(count);
    const Span staged = block.span();
    copy_on_host(staged.mapped(), static_cast<const std::byte*>(from) + done, count);
    staged.buffer->flush(staged.offset, count);
    record_copy(context, target + done, staged, count);
    context.stream.hold(std::make_shared<vulkan::Block>(std::move(block)),
                        round_up(count, vulkan::Pool::kAlignment));
    count >= kLargeBytes ? context.stream.flush() : context.stream.pause();
  }
}

void download(c10::Device device, void* to, const void* from, size_t bytes) {
  runtime::refuse_during_capture("Reading a value on the host");
  Context& context = runtime::context_for(device);
  const auto lock = runtime::lock_device(context.mutex);
  const Span source = find_on_device(context, from, bytes);
  if (const auto pinned = find_pinned(context, to, bytes)) {
    copy_pinned(context, *pinned, source, bytes);
    context.raise_fault();
    return;
  }
  for (uint64_t done = 0; done < bytes; done += kPieceBytes) {
    const uint64_t count = std::min(kPieceBytes, bytes - done);
    vulkan::Block block = context.staging_pool.allocate(count);
    const Span staged = block.span();
    staged.buffer->flush(staged.offset, count);  // or a cached line could overwrite the result
    record_copy(context, staged, source + done, count);
    try {
      context.wait_idle();
    } catch (...) {
      // The copy may still be to come.
      context.stream.hold(std::make_shared<vulkan::Block>(std::move(block)), 0);
      throw;
    }
    context.raise_fault();
    staged.buffer->invalidate(staged.offset, count);
    copy_on_host(static_cast<std::byte*>(to) + done, staged.mapped(), count);
  }
}

at::HostAllocator* pinned_allocator() {
  static auto* const instance = new PinnedAllocator;
  return instance;
}

bool is_pinned(const void* data) {
  return !runtime::in_forked_child() && pinned_ranges().find(data).has_value();
}

}  // namespace gpuops::device
