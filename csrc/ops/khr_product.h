// What the kernels on KHR cooperative matrices share.
#pragma once

#include "ops/common.h"

namespace gpuops::ops {

// None of them needs more than four subgroups.
inline bool can_run_khr(const bridge::DeviceInfo& device, std::string_view shader,
                        vulkan::MatrixShape shape) {
  return device.features.cooperative_matrix && shape.m != 0 &&
         4 * device.subgroup_size <= device.max_threads && bridge::is_built(shader);
}

// The constants of shaders/common/khr_product.glsl.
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
