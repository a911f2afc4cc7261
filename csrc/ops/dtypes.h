// The dtypes of device tensors, as shaders/common/values.glsl knows them.
#pragma once

#include <c10/core/ScalarType.h>

#include "shaders/common/types.h"

namespace gpuops::ops {

// `type` must be one that device::has_kernels.
inline uint32_t shader_type(c10::ScalarType type) {
  using namespace shaders::common;
  switch (type) {
    case c10::kFloat:
      return FLOAT32;
    case c10::kHalf:
      return FLOAT16;
    case c10::kBFloat16:
      return BFLOAT16;
    case c10::kBool:
      return BOOL;
    case c10::kByte:
      return UINT8;
    case c10::kChar:
      return INT8;
    case c10::kShort:
      return INT16;
    case c10::kInt:
      return INT32;
    default:
      TORCH_INTERNAL_ASSERT(type == c10::kLong, "no kernel takes ", type);
      return INT64;
  }
}

// An integer type that carries the bits of any element of 1, 2, 4 or 8 bytes.
inline c10::ScalarType integer_of_size(size_t bytes) {
  return bytes == 1 ? c10::kByte : bytes == 2 ? c10::kShort : bytes == 4 ? c10::kInt : c10::kLong;
}

}  // namespace gpuops::ops
