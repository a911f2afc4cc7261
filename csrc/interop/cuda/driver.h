// The CUDA driver API, opened at run time so that nothing links against CUDA.
#pragma once

#include <c10/core/Device.h>
#include <cuda.h>

namespace gpuops::interop::cuda {

// cuda.h renames some of these to their _v2 forms, here and where they are used alike.
#define GPUOPS_CUDA_FUNCTIONS(X)     \
  X(cuCtxPopCurrent)                 \
  X(cuCtxPushCurrent)                \
  X(cuCtxSynchronize)                \
  X(cuDestroyExternalMemory)         \
  X(cuDeviceGet)                     \
  X(cuDeviceGetUuid)                 \
  X(cuDevicePrimaryCtxRetain)        \
  X(cuEventCreate)                   \
  X(cuEventRecord)                   \
  X(cuExternalMemoryGetMappedBuffer) \
  X(cuGetErrorString)                \
  X(cuImportExternalMemory)          \
  X(cuImportExternalSemaphore)       \
  X(cuInit)                          \
  X(cuMemExportToShareableHandle)    \
  X(cuMemFree)                       \
  X(cuMemRelease)                    \
  X(cuMemRetainAllocationHandle)     \
  X(cuMemcpyDtoDAsync)               \
  X(cuPointerGetAttribute)           \
  X(cuSignalExternalSemaphoresAsync) \
  X(cuStreamIsCapturing)             \
  X(cuStreamWaitEvent)               \
  X(cuWaitExternalSemaphoresAsync)

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a name
#define GPUOPS_DECLARE(name) decltype(&::name) name = nullptr;
  GPUOPS_CUDA_FUNCTIONS(GPUOPS_DECLARE)
#undef GPUOPS_DECLARE
};

const Driver& driver();

void check(CUresult result, const char* call);

#define GPUOPS_CUDA(function, ...) \
  ::gpuops::interop::cuda::check(::gpuops::interop::cuda::driver().function(__VA_ARGS__), #function)

// Makes the device's primary context, which is torch's, current. Autograd's threads may have none.
class CurrentContext {
 public:
  explicit CurrentContext(c10::Device device);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
};

inline CUdeviceptr device_pointer(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace gpuops::interop::cuda
