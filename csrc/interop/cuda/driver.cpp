#include "interop/cuda/driver.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/util/Exception.h>

#include <cstring>
#include <map>
#include <mutex>

#include "runtime/interop.h"

namespace gpuops::interop::cuda {
namespace {

Driver open_driver() {
  TORCH_CHECK(!at::detail::getCUDAHooks().hasROCM(),
              "gpuops cannot take the GPU tensors of a ROCm build of torch. Pass CPU tensors: they "
              "reach the same GPU through Vulkan.");
  void* library = platform::open_library("libcuda.so.1");
  TORCH_CHECK(
      library != nullptr,
      "gpuops: cannot open the CUDA driver, libcuda.so.1; put its folder on LD_LIBRARY_PATH");
  Driver api;
#define GPUOPS_LOAD(name)                                                                        \
  api.name =                                                                                     \
      reinterpret_cast<decltype(api.name)>(platform::find_symbol(library, C10_STRINGIZE(name))); \
  TORCH_CHECK(api.name != nullptr,                                                               \
              "gpuops: the CUDA driver is too old: it lacks " #name "; update it");
  GPUOPS_CUDA_FUNCTIONS(GPUOPS_LOAD)
#undef GPUOPS_LOAD
  TORCH_CHECK(api.cuInit(0) == CUDA_SUCCESS,
              "gpuops: the CUDA driver failed to start; check it with nvidia-smi");
  return api;
}

CUdevice handle_of(c10::Device device) {
  CUdevice handle = 0;
  GPUOPS_CUDA(cuDeviceGet, &handle, device.index());
  return handle;
}

CUcontext primary_context(c10::Device device) {
  static std::mutex mutex;
  static auto* const contexts = new std::map<int, CUcontext>;
  const std::scoped_lock lock(mutex);
  CUcontext& context = (*contexts)[device.index()];
  if (context == nullptr) GPUOPS_CUDA(cuDevicePrimaryCtxRetain, &context, handle_of(device));
  return context;
}

}  // namespace

const Driver& driver() {
  static const Driver api = open_driver();
  return api;
}

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver().cuGetErrorString(result, &reason);
  TORCH_CHECK_WITH(OutOfMemoryError, result != CUDA_ERROR_OUT_OF_MEMORY, "gpuops: ", call,
                   " ran out of memory");
  TORCH_CHECK(false, "gpuops: ", call, " failed: ", reason != nullptr ? reason : "unknown error");
}

CurrentContext::CurrentContext(c10::Device device) {
  GPUOPS_CUDA(cuCtxPushCurrent, primary_context(device));
}

CurrentContext::~CurrentContext() {
  CUcontext popped = nullptr;
  driver().cuCtxPopCurrent(&popped);
}

bool built() {
  return true;
}

std::array<uint8_t, 16> uuid(c10::Device device) {
  CUuuid id{};
  GPUOPS_CUDA(cuDeviceGetUuid, &id, handle_of(device));
  std::array<uint8_t, 16> bytes{};
  std::memcpy(bytes.data(), id.bytes, bytes.size());
  return bytes;
}

}  // namespace gpuops::interop::cuda
