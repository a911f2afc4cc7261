#include "interop/resident.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include "runtime/context.h"
#include "runtime/devices.h"
#include "runtime/interop.h"
#include "runtime/launch.h"
#include "runtime/resident_ranges.h"
#include "vulkan/arithmetic.h"
#include "vulkan/counters.h"
#include "vulkan/platform.h"
#include "vulkan/settings.h"

namespace gpuops::interop {
namespace {

class HostAllocation {
 public:
  explicit HostAllocation(size_t bytes) : size_(std::max<size_t>(bytes, 1)) {
    Context& context = context_for(c10::kCPU);
    const vulkan::DeviceInfo& info = context.info();
    if (std::cmp_greater(size_, largest_allocation()) && info.features.unified_memory) {
      oversize_ = c10::GetDefaultCPUAllocator()->allocate(size_);
      vulkan::counters.allocated.add(size_);
    } else {
      if (!info.features.mapped_video && !info.features.unified_memory) {
        TORCH_WARN_ONCE("gpuops cannot map the video memory of ", info.name,
                        " (resizable BAR is off), so resident tensors lie in system memory and "
                        "kernels reach them at bus speed. Turn it on in the firmware, or use the "
                        "vulkan device.");
      }
      block_.emplace(context.resident_pool.allocate(size_));
    }
    resident_ranges().add(data(), {.size = size_,
                                   .device_type = c10::kCPU,
                                   .context = &context,
                                   .span = block_ ? block_->span() : vulkan::Span{}});
  }

  ~HostAllocation() {
    resident_ranges().remove(data());
    if (!block_) vulkan::counters.allocated.remove(size_);
  }

  HostAllocation(const HostAllocation&) = delete;
  HostAllocation& operator=(const HostAllocation&) = delete;

  void* data() const { return block_ ? block_->span().mapped() : oversize_.get(); }

 private:
  size_t size_;
  std::optional<vulkan::Block> block_;
  c10::DataPtr oversize_;  // too large for one buffer: each call imports the windows it needs
};

// Video memory need not be mappable, so its tensor gets addresses that are reserved and no more.
class UnmappedAllocation {
 public:
  explicit UnmappedAllocation(size_t bytes)
      : size_(std::max<size_t>(bytes, 1)),
        block_(context_for(c10::kCPU).video_pool.allocate(size_)),
        data_(platform::reserve_addresses(size_)) {
    TORCH_CHECK_WITH(
        OutOfMemoryError, data_ != nullptr,
        "gpuops: the process is out of address space; raise or remove its `ulimit -v`");
    resident_ranges().add(data_, {.size = size_,
                                  .device_type = c10::kCPU,
                                  .context = &context_for(c10::kCPU),
                                  .span = block_.span()});
  }

  ~UnmappedAllocation() {
    resident_ranges().remove(data_);
    platform::release_addresses(data_, size_);
  }

  UnmappedAllocation(const UnmappedAllocation&) = delete;
  UnmappedAllocation& operator=(const UnmappedAllocation&) = delete;

  void* data() const { return data_; }

 private:
  size_t size_;
  vulkan::Block block_;
  void* data_;
};

template <class Allocation>
void destroy(void* allocation) {
  if (!in_forked_child()) delete static_cast<Allocation*>(allocation);
}

template <class Allocation>
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto* allocation = new Allocation(bytes);
    return {allocation->data(), allocation, &destroy<Allocation>, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

template <class Allocation>
at::Tensor empty_cpu(at::IntArrayRef sizes, const at::TensorOptions& options) {
  static auto* const allocator = new Allocator<Allocation>;
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   options.dtype().toScalarType(), std::nullopt);
}

// torch's caching allocator must own resident CUDA memory, since it alone tracks the streams that
// use a block. Its pools can be made only from Python, which implements this op.
at::Tensor empty_resident_cuda(at::IntArrayRef sizes, const at::TensorOptions& options) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("gpuops::_resident_cuda_bytes", "")
                             .typed<at::Tensor(int64_t, int64_t)>();
  const size_t bytes =
      at::detail::computeStorageNbytesContiguous(sizes, options.dtype().itemsize());
  // torch cannot load a saved storage that holds part of an element.
  const auto held = static_cast<int64_t>(std::max(bytes, options.dtype().itemsize()));
  const at::Tensor memory = op.call(held, options.device().index());
  return at::empty({0}, options).set_(memory.storage(), 0, sizes);
}

}  // namespace

bool is_resident(const at::Tensor& tensor) {
  if (tensor.is_privateuseone()) return c10::get_privateuse1_backend() == "vulkan";
  return (tensor.is_cpu() || tensor.is_cuda()) && tensor.has_storage() &&
         resident_ranges().find(tensor.storage().data()).has_value();
}

int64_t largest_allocation() {
  const DeviceInfo& info = device_info(c10::kCPU);
  // Pools round their buffers up.
  const uint64_t bytes = std::min(info.max_allocation_bytes, info.memory_bytes) - 2 * kMiB;
  return tuned("max_allocation_bytes", static_cast<int64_t>(bytes));
}

at::Tensor empty_resident(at::IntArrayRef sizes, const at::TensorOptions& options) {
  if (options.device().is_privateuseone()) return at::empty(sizes, options);
  if (options.device().is_cuda()) {
    context_for(options.device());  // explains itself better than a failure inside the allocator
    return empty_resident_cuda(sizes, options);
  }
  return empty_cpu<HostAllocation>(sizes, options);
}

at::Tensor empty_for_kernels(at::IntArrayRef sizes, const at::TensorOptions& options) {
  const bool unmapped = options.device().is_cpu() && !device_info(c10::kCPU).reads_resident_quickly;
  return unmapped ? empty_cpu<UnmappedAllocation>(sizes, options) : empty_resident(sizes, options);
}

bool is_reached_in_place(const at::Tensor& tensor) {
  const vulkan::Features& features = device_info(c10::kCPU).features;
  if (is_resident(tensor)) return true;
  // Drivers may refuse to import memory that a file or another process backs.
  if (!features.unified_memory || !features.host_import || !owns_its_memory(tensor)) return false;
  // Or any memory, if they may pin no more. One element stands for the rest.
  View first = read(tensor, Layout::Strided);
  if (first.numel() == 0) return true;
  first.sizes.assign(first.sizes.size(), 1);
  Launch launch(c10::kCPU);
  const bool imported = launch.in_place(first).has_value();
  launch.finish();
  return imported;
}

at::Tensor empty_beside(const at::Tensor& like, at::IntArrayRef sizes, at::ScalarType dtype) {
  const at::TensorOptions options = like.options().dtype(dtype);
  return is_resident(like) ? empty_resident(sizes, options) : at::empty(sizes, options);
}

bool owns_its_memory(const at::Tensor& tensor) {
  if (tensor.is_privateuseone()) return true;
  const c10::DataPtr& memory = tensor.storage().data_ptr();
  return tensor.storage().resizable() &&
         (memory.get_context() == memory.get() || memory.get_deleter() == &destroy<HostAllocation>);
}

}  // namespace gpuops::interop
