// What the 4-bit ops' schemas and kernels share.
#pragma once

#include "ops/common.h"

namespace gpuops::ops::int4 {

// The fields of a PackedInt4: int8 [rows, groups, group size / 2] and bfloat16 [rows, groups].
struct Packed {
  Tensor data;
  Tensor scale;
  int64_t columns;

  Packed part(runtime::Chunk rows) const {
    return {data.narrow(0, rows.first, rows.count), scale.narrow(0, rows.first, rows.count),
            columns};
  }
};

// These take checked arguments, and fill the last.
void launch_quantize(const Tensor& weight, const Packed& packed);
void launch_dequantize(const Packed& packed, const Tensor& result);
// `result` is contiguous and not empty, and the weight has columns. `bias` may be undefined.
void launch_few_rows(const Tensor& x, const Packed& weight, const Tensor& bias,
                     const Tensor& result);

}  // namespace gpuops::ops::int4
