#include "runtime/storage.h"

namespace gpuops::runtime {

bool lies_within_storage(const at::TensorBase& tensor) {
  if (tensor.numel() == 0) return true;
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  return static_cast<size_t>(last + 1) * tensor.itemsize() <= tensor.storage().nbytes();
}

}  // namespace gpuops::runtime
