// CUDA tensors: addressed in place where Vulkan can reach them, else copied through a shared
// buffer. A shared timeline semaphore orders each submission on torch's current stream.
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "interop/cuda/driver.h"
#include "interop/cuda/exported.h"
#include "interop/cuda/imports.h"
#include "runtime/interop.h"
#include "runtime/resident_ranges.h"
#include "vulkan/arithmetic.h"
#include "vulkan/device/loss_watch.h"

namespace gpuops::interop::cuda {
namespace {

using vulkan::Span;

// Every submission costs a round trip between the two drivers, so chunks are large.
constexpr int64_t kChunkBytes = 504 * kMiB;
constexpr int64_t kAdviseFromBytes = 64 * kMiB;
constexpr const char* kLossWarning =
    "gpuops: the Vulkan device is lost (a GPU reset?). The CUDA tensors that its last ops wrote "
    "are undefined; restart the process.";

CUexternalSemaphore import_semaphore(const vulkan::Timeline& timeline) {
  CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC handle{
      .type = CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD};
  handle.handle.fd = timeline.export_fd();
  CUexternalSemaphore semaphore = nullptr;
  const CUresult result = driver().cuImportExternalSemaphore(&semaphore, &handle);
  if (result != CUDA_SUCCESS) platform::close_descriptor(handle.handle.fd);
  check(result, "cuImportExternalSemaphore");
  return semaphore;
}

class CudaLink final : public Link {
 public:
  CudaLink(Context& context, c10::Device device)
      : context_(context),
        device_(device),
        timeline_(context.device, true),
        imports_(context, device),
        staging_([this](uint64_t bytes) { return allocate_staging(bytes); }) {
    const CurrentContext current(device_);
    semaphore_ = import_semaphore(timeline_);
    GPUOPS_CUDA(cuEventCreate, &last_op_, CU_EVENT_DISABLE_TIMING);
    loss_watch_ = std::make_unique<vulkan::LossWatch>(context.device, timeline_, kLossWarning);
  }

  void begin() override {
    auto current = std::make_unique<CurrentContext>(device_);
    auto* stream = static_cast<CUstream>(
        c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device_).native_handle());
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    GPUOPS_CUDA(cuStreamIsCapturing, stream, &capture);
    TORCH_CHECK(capture == CU_STREAM_CAPTURE_STATUS_NONE,
                "gpuops ops cannot be captured in a CUDA graph, because a replay would not run "
                "their Vulkan kernels. Call them outside the captured region.");
    // The timeline must rise in order, and the staging memory is reused, on any stream.
    if (stream != stream_) GPUOPS_CUDA(cuStreamWaitEvent, stream, last_op_, 0);
    stream_ = stream;
    imports_.begin();
    current_ = std::move(current);
  }

  void end(bool failed) override {
    const CUresult result = driver().cuEventRecord(last_op_, stream_);
    current_.reset();
    if (!failed) check(result, "cuEventRecord");
  }

  Reach reach(const View& view) override { return locate(view) ? Reach::InPlace : Reach::Staged; }

  std::optional<Span> locate(const View& view) override {
    if (const auto range = resident_ranges().find(view.data)) return range->span;
    return imports_.locate(view);
  }

  Span stage(const Boxes& boxes, Scope& scope) override {
    const int64_t bytes = count_staged(boxes);
    if (bytes >= kAdviseFromBytes) {
      TORCH_WARN_ONCE(
          "gpuops is copying large CUDA tensors, because Vulkan cannot address the memory of "
          "torch's default allocator. To avoid the copies, run with "
          "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or make the tensors inside `with "
          "gpuops.resident_allocations():`.");
    }
    const int64_t offset = staging_offset(boxes);
    const Span span = scope.hold(staging_.allocate(offset + bytes)) + offset;
    const auto copy = [this](const View& to, const View& from) { copy_on_stream(to, from); };
    if (boxes.front().reads()) gather(boxes, cuda_pointer(span), copy);
    if (boxes.front().writes()) {
      scope.after_submission.emplace_back([=] { scatter(boxes, cuda_pointer(span), copy); });
    }
    return span;
  }

  int64_t staging_budget() const override { return kChunkBytes; }

  void submit(Scope scope) override {
    const vulkan::Queue::Handshake handshake{.timeline = &timeline_, .start = value_ += 2};
    CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS signal{};
    signal.params.fence.value = handshake.start;
    GPUOPS_CUDA(cuSignalExternalSemaphoresAsync, &semaphore_, &signal, 1, stream_);
    context_.queue.submit(&handshake);
    loss_watch_->expect(handshake.start + 1);
    CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS wait{};
    wait.params.fence.value = handshake.start + 1;
    GPUOPS_CUDA(cuWaitExternalSemaphoresAsync, &semaphore_, &wait, 1, stream_);
    for (const auto& step : scope.after_submission) step();
  }

  void trim() override {
    const CurrentContext current(device_);
    imports_.clear();
    staging_.trim();
  }

  void trim_torch() override { at::getDeviceAllocator(c10::kCUDA)->emptyCache(); }

 private:
  std::shared_ptr<const vulkan::Buffer> allocate_staging(uint64_t bytes) {
    // Frees the large buffer that this one replaces, which submissions may still hold.
    if (bytes >= kAdviseFromBytes) context_.queue.wait_idle();
    try {
      return allocate_exported(context_, device_, bytes);
    } catch (const c10::OutOfMemoryError&) {
      trim_torch();
      return allocate_exported(context_, device_, bytes);
    }
  }

  void copy_on_stream(const View& to, const View& from) const {
    if (to.is_contiguous() && from.is_contiguous()) {
      GPUOPS_CUDA(cuMemcpyDtoDAsync, device_pointer(to.data), device_pointer(from.data),
                  from.bytes(), stream_);
    } else {
      copy_with_torch(to, from, device_);
    }
  }

  Context& context_;
  c10::Device device_;
  vulkan::Timeline timeline_;
  std::unique_ptr<vulkan::LossWatch> loss_watch_;
  uint64_t value_ = 0;
  CUexternalSemaphore semaphore_ = nullptr;
  CUevent last_op_ = nullptr;
  CUstream stream_ = nullptr;
  std::unique_ptr<CurrentContext> current_;  // for the length of an op
  Imports imports_;
  vulkan::Pool staging_;
};

}  // namespace

std::unique_ptr<Link> make_link(Context& context, c10::Device device) {
  return std::make_unique<CudaLink>(context, device);
}

}  // namespace gpuops::interop::cuda
