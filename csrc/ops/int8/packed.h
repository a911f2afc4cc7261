// What the ops that write, read and multiply the packed int8 layout share.
#pragma once

#include "ops/checks.h"
#include "ops/int8/plan.h"
#include "ops/product/packed.h"
#include "ops/rows.h"

namespace gpuops::ops::int8 {

constexpr int64_t kMaxTileSide = 256;

// The tensors of a PackedInt8.
struct Packed {
  Tensor data;
  Tensor sums;
  Tensor scale;
  Tensor offset;
};

// Binds the row tiles that hold `chunk`, which starts at a tile.
inline packing::Tiles bind_tiles(runtime::Launch& launch, const runtime::View& data,
                                 runtime::Chunk chunk) {
  const int64_t tile_rows = data.sizes[2];
  const int64_t row_tiles = ceil_div(chunk.count, tile_rows);
  return {.data = launch.dense(data.narrow(0, chunk.first / tile_rows, row_tiles)),
          .tile_rows = u32(tile_rows),
          .tile_columns = u32(data.sizes[3]),
          .column_tiles = u32(data.sizes[1]),
          .padded_rows = u32(row_tiles * tile_rows)};
}

inline void check_tile(const char* op, int64_t coop_m, int64_t coop_k) {
  TORCH_CHECK(coop_m >= 1 && coop_m <= kMaxTileSide, op, ": expected coop_m from 1 to ",
              kMaxTileSide, ", got ", coop_m);
  TORCH_CHECK(coop_k >= 4 && coop_k <= kMaxTileSide && coop_k % 4 == 0, op,
              ": expected coop_k to be a multiple of 4 from 4 to ", kMaxTileSide, ", got ", coop_k);
}

inline c10::SymInt tiles_for(const c10::SymInt& size, int64_t side) {
  return (size + (side - 1)) / side;
}

extern const product::Format kFormat;

// Quantizes some bound rows of that type.
void dispatch_quantize(runtime::Launch& launch, uint32_t type, uint32_t scales,
                       const packing::QuantizeParameters& p, bool c4 = false);

// Fills `packed`. `scale` and `offset` are float32 or undefined. With `c4_columns`, `x` is
// [quads, rows, 4], and each quad is contiguous and aligned.
void record_quantize(runtime::Launch& launch, const Tensor& x, const Tensor& scale,
                     const Tensor& offset, bool symmetric, const Packed& packed,
                     std::optional<int64_t> c4_columns = {});

// `x` is either floating, or undefined with `packed_x` in its place.
struct Linear {
  Tensor x;
  Packed packed_x;
  Packed weight;
  int64_t columns;
  Tensor bias;
};

// Fills `result`, [M, N]. The arguments have been checked.
void launch_linear(const Linear& linear, const Tensor& result);

}  // namespace gpuops::ops::int8
