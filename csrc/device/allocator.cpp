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
  c10::Device device;
  std::atomic<runtime::Origin> origin{0};

  // NOLINTNEXTLINE(performance-no-int-to-ptr): only kernels follow it
  void* data() const { return reinterpret_cast<void*>(block.span().address()); }
  int64_t bytes() const { return static_cast<int64_t>(block.size()); }
};

void report_to_profiler(void* data, int64_t change, c10::Device device) {
  if (!c10::memoryProfilingEnabled()) return;
  const vulkan::Pool& pool = runtime::context_for(device).stream.pool;
  c10::reportMemoryUsageToProfiler(data, change, pool.allocated().all.bytes.current,
                                   pool.reserved().all.bytes.current, device);
}

void release(void* handle) {
  if (handle == nullptr || runtime::in_forked_child()) return;
  const auto* allocation = static_cast<const Allocation*>(handle);
  const auto [data, bytes, device] =
      std::tuple(allocation->data(), allocation->bytes(), allocation->device);
  delete allocation;
  report_to_profiler(data, -bytes, device);
}

void fill_stats(const vulkan::Usage& usage, c10::CachingAllocator::StatArray& bytes,
                c10::CachingAllocator::StatArray& counts) {
  using enum c10::CachingAllocator::StatType;
  const auto stat = [](const vulkan::Tally& tally) {
    return c10::CachingAllocator::Stat{.current = static_cast<int64_t>(tally.current),
                                       .peak = static_cast<int64_t>(tally.peak),
                                       .allocated = static_cast<int64_t>(tally.added),
                                       .freed = static_cast<int64_t>(tally.removed)};
  };
  for (const auto& [type, share] :
       {std::pair(AGGREGATE, usage.all), std::pair(SMALL_POOL, usage.small),
        std::pair(LARGE_POOL, usage.large)}) {
    bytes[static_cast<size_t>(type)] = stat(share.bytes);
    counts[static_cast<size_t>(type)] = stat(share.count);
  }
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
    try {
      auto* made = new Allocation{context.stream.allocate(bytes), device};
      c10::DataPtr memory(made->data(), made, &release, device);
      report_to_profiler(made->data(), made->bytes(), device);
      return memory;
    } catch (const c10::OutOfMemoryError& error) {
      ++failures_;
      const uint64_t allocated = context.stream.pool.allocated().all.bytes.current;
      const uint64_t reserved = context.stream.pool.reserved().all.bytes.current;
      c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(bytes), allocated, reserved, device);
      const uint64_t largest = context.info().max_allocation_bytes;
      const std::string cure =
          bytes > largest
              ? c10::str("The driver promises only ", format_size(largest),
                         " in one allocation, so split the tensor. from_pretrained does that for "
                         "an embedding or a head if it is given device_map=\"vulkan\"")
              : "Use a smaller batch or gradient checkpointing";
      TORCH_CHECK_WITH(OutOfMemoryError, false, "Vulkan out of memory. Tried to allocate ",
                       format_size(bytes), " on ", device, " (", context.info().name,
                       "), which has ", format_size(context.stream.total_bytes()),
                       ". Tensors take ", format_size(allocated), " of the ", format_size(reserved),
                       " that are reserved. ", cure, ". (", error.msg(), ")");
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
    c10::CachingDeviceAllocator::DeviceStats stats;
    fill_stats(pool.allocated(), stats.allocated_bytes, stats.allocation);
    fill_stats(pool.reserved(), stats.reserved_bytes, stats.segment);
    stats.active_bytes = stats.allocated_bytes;
    stats.active = stats.allocation;
    stats.num_ooms = failures_;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    stream_of(index).pool.reset_totals();
    failures_ = 0;
  }
  void resetPeakStats(c10::DeviceIndex index) override { stream_of(index).pool.reset_peaks(); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const runtime::Context& context = runtime::context_for(resolved(c10::Device(kType, index)));
    const uint64_t room = context.stream.room();
    const auto reported = free_memory(context.device.physical());
    return {std::min(room, reported.value_or(room)), context.stream.total_bytes()};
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

double memory_fraction(c10::DeviceIndex index) {
  return stream_of(index).memory_fraction;
}

void set_memory_fraction(c10::DeviceIndex index, double fraction) {
  runtime::Context& context = runtime::context_for(c10::Device(kType, index));
  const auto lock = runtime::lock_device(context.mutex);
  context.stream.memory_fraction = fraction;
  // Or tensors would go on being made past the limit, from what is cached.
  if (context.stream.room() == 0) context.empty_cache();
}

void register_allocator() {
  c10::SetAllocator(kType, allocator());
}

}  // namespace gpuops::device
