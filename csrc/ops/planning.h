// What the families' plans share. A plan is a pure function from shapes and a description of the
// device to kernels, so it needs neither torch nor a GPU.
#pragma once

#include <algorithm>

#include "shaders/common/interface.h"
#include "vulkan/arithmetic.h"
#include "vulkan/device/device_info.h"
#include "vulkan/settings.h"

namespace gpuops::ops {

using namespace shaders::common;
using vulkan::DeviceInfo;
using vulkan::MatrixShape;
using vulkan::tuned;

inline uint32_t u32(int64_t value) {
  return static_cast<uint32_t>(value);
}

inline int64_t item_bytes(uint32_t type) {
  return type == FLOAT32 ? 4 : type == INT8 ? 1 : 2;
}

// A power of two that covers `wanted` threads, between one subgroup and `most`.
inline uint32_t workgroup_size(const DeviceInfo& device, int64_t wanted, int64_t most = 1024) {
  const uint32_t covering = std::bit_ceil(u32(std::min(wanted, most)));
  return std::min(std::max(covering, device.subgroup_size), std::bit_floor(device.max_threads));
}

// The device's KHR matrices of a type, if it can run kernels of four subgroups on them.
inline std::optional<MatrixShape> matrices_of(const DeviceInfo& device, uint32_t type) {
  const MatrixShape shape = type == FLOAT16 ? device.float16_shape
                            : type == INT8  ? device.int8_shape
                                            : device.bfloat16_shape;
  const bool usable = device.features.cooperative_matrix && type != FLOAT32 && shape.m != 0 &&
                      4 * device.subgroup_size <= device.max_threads;
  return usable ? std::optional(shape) : std::nullopt;
}

struct Operands {
  MatrixShape matrices;
  uint32_t element;
};

// Those, or for bfloat16 the float16 ones. See shaders/common/scaling.glsl.
inline std::optional<Operands> operands_for(const DeviceInfo& device, uint32_t type) {
  for (const uint32_t element : {type, type == BFLOAT16 ? FLOAT16 : type}) {
    if (const auto matrices = matrices_of(device, element)) return Operands{*matrices, element};
  }
  return std::nullopt;
}

inline std::string_view variant_for(uint32_t type) {
  return type == FLOAT16 ? "float16" : "bfloat16";
}

template <class Kernel>
Kernel with_matrices(Kernel kernel, MatrixShape shape) {
  kernel.full_subgroups = true;
  kernel.SHAPE_M = shape.m;
  kernel.SHAPE_N = shape.n;
  kernel.SHAPE_K = shape.k;
  return kernel;
}

}  // namespace gpuops::ops
