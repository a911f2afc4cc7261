#include "interop/cuda/exported.h"

#include <cstdio>

#include "interop/cuda/driver.h"
#include "runtime/devices.h"
#include "runtime/resident_ranges.h"
#include "vulkan/counters.h"

namespace gpuops::interop::cuda {
namespace {

// The deleter of an exported buffer, which is also where its CUDA side is kept.
struct Mapping {
  std::shared_ptr<vulkan::Buffer> buffer;
  c10::Device device;
  CUexternalMemory memory = nullptr;
  CUdeviceptr pointer = 0;

  void operator()(const vulkan::Buffer* /*unused*/) {
    try {
      const CurrentContext current(device);
      driver().cuCtxSynchronize();
      if (pointer != 0) driver().cuMemFree(pointer);
      driver().cuDestroyExternalMemory(memory);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): CUDA has already shut down
    }
    buffer.reset();
  }
};

}  // namespace

std::shared_ptr<const vulkan::Buffer> allocate_exported(Context& context, c10::Device device,
                                                        uint64_t bytes) {
  const CurrentContext current(device);
  Mapping mapping{.buffer = context.allocate(bytes, vulkan::Placement::Exported), .device = device};
  CUDA_EXTERNAL_MEMORY_HANDLE_DESC handle{.type = CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD,
                                          .size = mapping.buffer->allocation_size()};
  handle.handle.fd = mapping.buffer->export_fd();
  const CUresult imported = driver().cuImportExternalMemory(&mapping.memory, &handle);
  if (imported != CUDA_SUCCESS) platform::close_descriptor(handle.handle.fd);
  check(imported, "cuImportExternalMemory");

  std::shared_ptr<const vulkan::Buffer> owner(mapping.buffer.get(), mapping);
  const CUDA_EXTERNAL_MEMORY_BUFFER_DESC range{.size = bytes};
  GPUOPS_CUDA(cuExternalMemoryGetMappedBuffer, &std::get_deleter<Mapping>(owner)->pointer,
              mapping.memory, &range);
  return owner;
}

std::byte* cuda_pointer(const vulkan::Span& span) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): CUDA's pointers are integers
  return reinterpret_cast<std::byte*>(std::get_deleter<Mapping>(span.buffer)->pointer +
                                      span.offset);
}

// The segment allocator behind the torch.cuda.MemPool of python/gpuops/_cuda_pool.py.
extern "C" {

// Null makes torch free its cache and try again, and then raise OutOfMemoryError.
GPUOPS_API void* gpuops_cuda_allocate(size_t bytes, int index, void* /*stream*/) {
  try {
    const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
    Context& context = context_for(device);
    const vulkan::Span span{.buffer = allocate_exported(context, device, bytes)};
    resident_ranges().add(
        cuda_pointer(span),
        {.size = bytes, .device_type = c10::kCUDA, .context = &context, .span = span});
    vulkan::counters.allocated.add(bytes);
    vulkan::counters.reserved.add(bytes);
    return cuda_pointer(span);
  } catch (const c10::OutOfMemoryError&) {
    return nullptr;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return nullptr;
  }
}

GPUOPS_API void gpuops_cuda_free(void* pointer, size_t /*bytes*/, int /*index*/, void* /*stream*/) {
  if (in_forked_child()) return;
  const ResidentRanges::Range range = resident_ranges().remove(pointer);
  vulkan::counters.allocated.remove(range.size);
  vulkan::counters.reserved.remove(range.size);
  // Submissions hold the buffer until they are retired, and torch may need the memory at once.
  const std::unique_lock lock(range.context->mutex, std::try_to_lock);
  try {
    if (lock) range.context->queue.wait_idle();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next op reports it
  }
}
}

}  // namespace gpuops::interop::cuda
