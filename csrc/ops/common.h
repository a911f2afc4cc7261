// The small helpers that all ops use.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/planning.h"
#include "runtime/launch.h"

namespace gpuops::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

std::string dtype_name(at::ScalarType type);
bool is_float_type(at::ScalarType type);

// The tensor with its values in memory: negated, conjugated and zero tensors keep them in a flag.
// It may be undefined.
Tensor materialized(const Tensor& tensor);

// The tensor, or a copy that is contiguous and starts at a vector. It may be undefined.
Tensor aligned(const Tensor& tensor, at::MemoryFormat format = at::MemoryFormat::Contiguous);

// As shaders know it; ABSENT for an undefined tensor.
uint32_t float_type(const Tensor& tensor);

inline Tensor or_undefined(const OptionalTensor& tensor) {
  return tensor.value_or(Tensor());
}

inline OptionalTensor or_none(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

}  // namespace gpuops::ops
