#include "bridge/storage.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <cerrno>

namespace gpuops::bridge {

bool lies_within_storage(const at::TensorBase& tensor) {
  if (tensor.numel() == 0) return true;
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  return static_cast<size_t>(last + 1) * tensor.itemsize() <= tensor.storage().nbytes();
}

bool is_write_protected([[maybe_unused]] const at::TensorBase& tensor) {
#ifdef __linux__
  if (tensor.numel() == 0) return false;
  // The kernel adds 0 to the first word atomically, and reports the fault that a store would raise.
  const uintptr_t word = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) / 4 * 4;
  uint32_t unwatched = 0;
  return syscall(SYS_futex, &unwatched, FUTEX_WAKE_OP_PRIVATE, 0, nullptr, word,
                 FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0)) < 0 &&
         errno == EFAULT;
#else
  return false;
#endif
}

}  // namespace gpuops::bridge
