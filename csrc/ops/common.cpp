#include "ops/common.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <bit>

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

uint32_t float_type(const Tensor& tensor) {
  if (!tensor.defined()) return 3;
  if (tensor.scalar_type() == at::kFloat) return 0;
  return tensor.scalar_type() == at::kHalf ? 1 : 2;
}

uint32_t workgroup_size(const bridge::DeviceInfo& device, int64_t wanted, int64_t most) {
  const uint32_t covering = std::bit_ceil(u32(std::min(wanted, most)));
  return std::min(std::max(covering, device.subgroup_size), std::bit_floor(device.max_threads));
}

}  // namespace gpuops::ops
