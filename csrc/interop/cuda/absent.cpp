#include <c10/util/Exception.h>

#include "runtime/interop.h"

namespace gpuops::interop::cuda {
namespace {

constexpr const char* kAdvice =
    "gpuops was built without cuda.h, or not for Linux, so it cannot take this device's tensors. "
    "With an NVIDIA card on Linux, reinstall it beside a CUDA build of torch or with CUDA_HOME "
    "set. "
    "Otherwise, as with a ROCm build of torch, pass CPU tensors: they reach the same GPU through "
    "Vulkan.";

}  // namespace

bool built() {
  return false;
}

std::array<uint8_t, 16> uuid(c10::Device /*device*/) {
  TORCH_CHECK(false, kAdvice);
}

std::unique_ptr<Link> make_link(Context& /*context*/, c10::Device /*device*/) {
  TORCH_CHECK(false, kAdvice);
}

}  // namespace gpuops::interop::cuda
