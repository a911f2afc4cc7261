// One dispatch of a few rows times some weights, as ops describe it and as a graph extends it.
#pragma once

#include "ops/linear_rows/plan.h"
#include "runtime/launch.h"
#include "runtime/passes.h"

namespace gpuops::ops::linear_rows {

struct Linear {
  const DeviceInfo* device;
  Kernel kernel;
  shader::Parameters p;  // but for what `lowered` fills in
  shader::Extras extras{};
  uint32_t parts = 1;

  // It starts with the part that `p` has.
  Linear(const DeviceInfo& device, const Kernel& kernel, const shader::Parameters& p);

  // All that it reads, but for `a`.
  runtime::Addresses operands() const;
  vulkan::Call<shader::Parameters, shader::Constants> lowered(runtime::Keep keep) const;
  void dispatch(runtime::Launch& launch, runtime::Order order) const;
};

// What a submission's budget counts. Reading the weight takes as long as many rows would.
inline double flops_for(int64_t row_tiles, int64_t n, int64_t depth) {
  return 64.0 * static_cast<double>(row_tiles * n) *
         static_cast<double>(std::max<int64_t>(depth, 32));
}

}  // namespace gpuops::ops::linear_rows
