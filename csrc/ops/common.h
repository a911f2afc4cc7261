// The small helpers that all ops use.
#pragma once

#include <ATen/core/Tensor.h>

#include "bridge/launch.h"

namespace gpuops::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

std::string dtype_name(at::ScalarType type);
bool is_float_type(at::ScalarType type);

// The tensor with its values in memory: negated, conjugated and zero tensors keep them in a flag.
// It may be undefined.
Tensor materialized(const Tensor& tensor);

// The TYPE constant of shaders/common/floats.glsl; ABSENT for an undefined tensor.
uint32_t float_type(const Tensor& tensor);

inline uint32_t u32(int64_t value) {
  return static_cast<uint32_t>(value);
}

inline Tensor or_undefined(const OptionalTensor& tensor) {
  return tensor.value_or(Tensor());
}

inline OptionalTensor or_none(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// A power of two that covers `wanted` threads, between one subgroup and `most`.
uint32_t workgroup_size(const bridge::DeviceInfo& device, int64_t wanted, int64_t most);

}  // namespace gpuops::ops
