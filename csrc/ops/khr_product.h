// The constants of shaders/common/khr_product.glsl.
#pragma once

#include "ops/common.h"

namespace gpuops::ops {

struct KhrProduct {
  static constexpr uint32_t kWholeTilesId = 16;

  vulkan::MatrixShape shape;
  uint32_t grid_m = 2;
  uint32_t grid_n = 2;
  uint32_t ways = 1;

  void configure(bridge::Kernel& kernel, const bridge::DeviceInfo& device) const {
    kernel.threads = grid_m * grid_n * ways * device.subgroup_size;
    kernel.set_from(10, {shape.m, shape.n, shape.k, grid_m, grid_n, ways});
  }
};

}  // namespace gpuops::ops
