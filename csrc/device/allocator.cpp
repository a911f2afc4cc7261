#include "device/allocator.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "device/device.h"
#include "runtime/context.h"
#include "runtime/devices.h"
#include "runtime/interrupt.h"
#include "runtime/launch.h"
#include "vulkan/memory/budget.h"

namespace gpuops::device {
namespace {

using c10::CachingAllocator::format_size;

struct Allocation {
  vulkan::Block block;
  std::atomic<runtime::Origin> origin{0};
};

void release(void* allocation) {
  if (!runtime::in_forked_child()) delete static_cast<Allocation*>(allocation);
}

Allocation* allocation_of(const at::TensorBase& tensor) {
  if (!tensor.is_privateuseone() || !tensor.has_storage()) return nullptr;
  return tensor.storage().data_ptr().cast_context<Allocation>(&release);
}

runtime::Stream& stream_of(c10::DeviceIndex index) {
  return runtime::context_for(resolved(c10::Device(kType, index))).stream;
}

void copy_bytes(c10::Device device, void* to, const void* from, size_t bytes) {
  runtime::Launch launch(device);
  const auto extent = static_cast<int64_t>(bytes);
  launch.declare(reinterpret_cast<uintptr_t>(from), extent, false, extent);
  launch.declare(reinterpret_cast<uintptr_t>(to), extent, true, extent);
  launch.copy({reinterpret_cast<uintptr_t>(to), {1}}, {reinterpret_cast<uintptr_t>(from), {1}},
              {extent}, 1);
  launch.finish();
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device = current();
    runtime::Context& context = runtime::context_for(device);
    used_ = true;
    if (bytes == 0) return {nullptr, nullptr, &release, device};
    const vulkan::Pool& pool = context.stream.pool;
    try {
      auto* made = new Allocation{context.stream.allocate(bytes)};
      // NOLINTNEXTLINE(performance-no-int-to-ptr): only kernels follow it
      return {reinterpret_cast<void*>(made->block.span().address()), made, &release, device};
    } catch (const c10::OutOfMemoryError& error) {
      ++failures_;
      const uint64_t largest = context.info().max_allocation_bytes;
      const std::string cure =
          bytes > largest
              ? c10::str("The driver promises only ", format_size(largest),
                         " in one allocation, so split the tensor. from_pretrained does that for "
                         "an embedding or a head if it is given device_map=\"vulkan\"")
              : "Use a smaller batch or gradient checkpointing";
      TORCH_CHECK_WITH(OutOfMemoryError, false, "Vulkan out of memory. Tried to allocate ",
                       format_size(bytes), " on ", device, " (", context.info().name,
                       "), which has ", format_size(context.stream.most_reserved()),
                       ". Tensors take ", format_size(pool.allocated.current()), " of the ",
                       format_size(pool.reserved.current()), " that are reserved. ", cure, ". (",
                       error.msg(), ")");
    }
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    copy_bytes(current(), to, from, bytes);
  }

  bool initialized() override { return used_; }
  void emptyCache(c10::MempoolId_t /*pool*/) override { runtime::empty_cache(); }
  void recordStream(const c10::DataPtr& /*memory*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const vulkan::Pool& pool = stream_of(index).pool;
    const auto stat = [](const vulkan::Gauge& gauge) {
      return c10::CachingAllocator::Stat{.current = static_cast<int64_t>(gauge.current()),
                                         .peak = static_cast<int64_t>(gauge.peak())};
    };
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.active_bytes[0] = stat(pool.allocated);
    stats.reserved_bytes[0] = stat(pool.reserved);
    stats.num_ooms = failures_;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override { failures_ = 0; }
  void resetPeakStats(c10::DeviceIndex index) override {
    stream_of(index).pool.allocated.reset_peak();
    stream_of(index).pool.reserved.reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const runtime::Context& context = runtime::context_for(resolved(c10::Device(kType, index)));
    const uint64_t total = context.stream.most_reserved();
    const uint64_t unused = total - std::min(total, context.stream.pool.reserved.current());
    const auto reported = free_memory(context.device.physical());
    return {std::min(unused, reported.value_or(unused)), total};
  }

 private:
  std::atomic<bool> used_{false};
  std::atomic<int64_t> failures_{0};
};

}  // namespace

c10::Allocator* allocator() {
  static auto* const instance = new Allocator;
  return instance;
}

void heed_origin(const at::TensorBase& tensor) {
  if (const Allocation* allocation = allocation_of(tensor)) runtime::heed(allocation->origin);
}

void note_origin(const at::TensorBase& tensor) {
  if (Allocation* allocation = allocation_of(tensor)) allocation->origin = runtime::origin_here();
}

void resize_storage(c10::StorageImpl& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr memory = allocator()->allocate(bytes);
  copy_bytes(storage.device(), memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

void register_allocator() {
  c10::SetAllocator(kType, allocator());
}

}  // namespace gpuops::device
