#include "ops/common.h"

#include <ATen/ops/zeros.h>

namespace gpuops::ops {

std::string dtype_name(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

bool is_float_type(at::ScalarType type) {
  return type == at::kFloat || type == at::kHalf || type == at::kBFloat16;
}

Tensor materialized(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (tensor._is_zerotensor()) return at::zeros_symint(tensor.sym_sizes(), tensor.options());
  return tensor.is_neg() || tensor.is_conj() ? tensor.clone() : tensor;
}

Tensor aligned(const Tensor& tensor, at::MemoryFormat format) {
  const bool ready =
      !tensor.defined() || (tensor.is_contiguous(format) &&
                            reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0);
  return ready ? tensor : tensor.clone(format);
}

uint32_t float_type(const Tensor& tensor) {
  if (!tensor.defined()) return ABSENT;
  if (tensor.scalar_type() == at::kFloat) return FLOAT32;
  return tensor.scalar_type() == at::kHalf ? FLOAT16 : BFLOAT16;
}

}  // namespace gpuops::ops
