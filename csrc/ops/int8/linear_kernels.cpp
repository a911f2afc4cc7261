// Records int8_linear's kernels.
#include "ops/int8/packed.h"
#include "ops/linear_rows/linear.h"

namespace gpuops::ops::int8 {
namespace {

using linear::Operand;
using linear::Parameters;
using runtime::Chunk;
using runtime::Layout;
using runtime::Order;

// The kernels read codes a vector at a time.
Packed aligned(Packed packed) {
  if (packed.data.defined() && reinterpret_cast<uintptr_t>(packed.data.const_data_ptr()) % 16 != 0)
    packed.data = packed.data.clone();
  return packed;
}

class Multiplier {
 public:
  Multiplier(runtime::Launch& launch, const Linear& linear)
      : launch_(launch), linear_(linear), column_tiles_(ceil_div(linear.columns, kPackColumns)) {}

  // The result's `features` columns.
  void run(const Tensor& result, Chunk features) {
    const Operand w = bind(linear_.weight, features);
    const Address bias =
        linear_.bias.defined()
            ? launch_.dense(runtime::read(linear_.bias).narrow(0, features.first, features.count))
            : 0;
    const bool floating = linear_.x.defined();
    const runtime::View x =
        floating ? runtime::read(linear_.x, Layout::Rows) : runtime::read(linear_.packed_x.data);
    const runtime::View y =
        runtime::write(result, Layout::Rows).narrow(1, features.first, features.count);

    const auto multiply_chunk = [&](Chunk chunk) {
      const runtime::Rows out = launch_.rows(y, chunk);
      Parameters p{.w = w,
                   .bias = bias,
                   .result = out.address,
                   .result_stride = u32(static_cast<int64_t>(out.row_stride) / y.item_size),
                   .m = u32(chunk.count),
                   .n = u32(features.count),
                   .k = u32(linear_.columns)};
      const runtime::Rows floats = floating ? launch_.rows(x, chunk) : runtime::Rows{};
      if (floating && multiply_few_rows(p, floats)) return;
      LinearKernel kernel =
          plan_linear(launch_.device(), {p.m, p.n, p.k, p.result_stride % 4 == 0});
      if (!floating) {
        p.x = bind(linear_.packed_x, chunk);
        if (!kernel.OWN_SUMS) p.x.sums = row_sums(linear_.packed_x, chunk);
      } else {
        p.x = quantize(p, floats, !kernel.OWN_SUMS);
      }
      // Beside x's sums.
      if (!kernel.OWN_SUMS) p.w.sums = row_sums(linear_.weight, features, Order::Independent);
      kernel.TYPE = float_type(result);
      kernel.BIAS_TYPE = float_type(linear_.bias);
      launch_.dispatch(kernel, p,
                       int64_t{ceil_div(p.m, kernel.TILE_M)} * ceil_div(p.n, kernel.TILE_N));
    };
    // Keeps a chunk's codes, and its results, under 1 GiB.
    const int64_t max_rows = kGiB / std::max(linear_.columns, result.size(1) * y.item_size);
    launch_.for_chunks(
        result.size(0), {x, y}, multiply_chunk,
        {.multiple = kPackRows,
         .max_rows = std::clamp<int64_t>(max_rows, 1, 1 << 22),
         .flops = 2.0 * static_cast<double>(y.numel()) * static_cast<double>(linear_.columns)});
  }

 private:
  // With no dispatch to quantize them, if they are few enough.
  bool multiply_few_rows(const Parameters& p, const runtime::Rows& floats) {
    const uint32_t type = float_type(linear_.x);
    const product::Packing packing{
        .format = INT8_TILES, .longest_run = 16, .group = kPackColumns, .band = kPackRows};
    auto kernel = linear_rows::plan_int8(launch_.device(), {type, p.m, p.n, p.k, packing});
    const uint64_t stride = p.m > 1 ? floats.row_stride / item_bytes(type) : 0;
    if (!kernel || floats.run_length != UINT32_MAX || stride > UINT32_MAX) return false;
    kernel->ADDEND_TYPE = float_type(linear_.bias);
    linear_rows::Linear(launch_.device(), *kernel,
                        {.part = {.codes = p.w.codes,
                                  .terms = {p.w.scale, p.w.offset},
                                  .result = p.result,
                                  .addend = p.bias,
                                  .n = p.n,
                                  .result_row = p.result_stride,
                                  .result_column = 1,
                                  .addend_column = 1},
                         .a = floats.address,
                         .m = p.m,
                         .k = p.k,
                         .a_row = static_cast<uint32_t>(stride),
                         .line = u32(column_tiles_ * kPackColumns)})
        .dispatch(launch_, Order::AfterEarlier);
    return true;
  }

  // With no columns nothing is read, but lavapipe loads even in a loop that it does not enter.
  Address valid(Address address) {
    return address != 0 ? address : launch_.scratch(kPackRows * kPackColumns);
  }

  Operand bind(const Packed& packed, Chunk rows) {
    const auto per_row = [&](const Tensor& values) {
      return launch_.dense(runtime::read(values).narrow(0, rows.first, rows.count));
    };
    return {.codes = valid(bind_tiles(launch_, runtime::read(packed.data), rows).data),
            .scale = per_row(packed.scale),
            .offset = per_row(packed.offset)};
  }

  Address row_sums(const Packed& packed, Chunk rows, Order order = Order::AfterEarlier) {
    const int64_t padded_rows = round_up(rows.count, kPackRows);
    const runtime::Rows partial =
        launch_.rows(runtime::read(packed.sums, Layout::Rows).narrow(1, rows.first, padded_rows),
                     {0, column_tiles_});
    return row_sums(valid(partial.address), partial.row_stride, padded_rows, order);
  }

  Address row_sums(Address partial_sums, uint64_t stride, int64_t padded_rows,
                   Order order = Order::AfterEarlier) {
    const linear::SumParameters p{.partial_sums = partial_sums,
                                  .stride = stride,
                                  .totals = launch_.scratch(padded_rows * 4),
                                  .row_tiles = u32(padded_rows / kPackRows),
                                  .column_tiles = u32(column_tiles_)};
    const uint32_t threads = workgroup_size(launch_.device(), launch_.device().tuning.widest_group);
    launch_.dispatch(linear::int8_row_sums({.THREADS = threads}), p, p.row_tiles, order);
    return p.totals;
  }

  Operand quantize(const Parameters& p, const runtime::Rows& floats, bool with_sums) {
    const int64_t padded_rows = round_up<int64_t>(p.m, kPackRows);
    const packing::QuantizeParameters q{
        .x = floats,
        .tiles = {launch_.scratch(padded_rows * column_tiles_ * kPackColumns), kPackRows,
                  kPackColumns, u32(column_tiles_), u32(padded_rows)},
        .sums = launch_.scratch(padded_rows * column_tiles_ * 4),
        .sums_stride = static_cast<uint64_t>(padded_rows * 4),
        .scale = launch_.scratch(padded_rows * 4),
        .offset = launch_.scratch(padded_rows * 4),
        .rows = p.m,
        .columns = p.k};
    dispatch_quantize(launch_, float_type(linear_.x), packing::FROM_RANGE, q);
    return {q.tiles.data, with_sums ? row_sums(q.sums, q.sums_stride, padded_rows) : 0, q.scale,
            q.offset};
  }

  runtime::Launch& launch_;
  const Linear& linear_;
  int64_t column_tiles_;
};

}  // namespace

void launch_linear(const Linear& linear, const Tensor& result) {
  const Linear ready{linear.x, aligned(linear.packed_x), aligned(linear.weight), linear.columns,
                     linear.bias};
  const int64_t features = result.size(1);
  // A huge weight goes in pieces, each of which can be staged, and multiplied by a tile of rows in
  // one submission.
  const int64_t most = round_up(
      tuned("int8.weight_bytes", kGiB - 16 * kMiB) / std::max<int64_t>(linear.columns, 256),
      kPackRows);
  const double flops =
      2.0 * static_cast<double>(std::min(result.size(0), kPackRows) * features * linear.columns);
  for (int64_t first = 0; first < features;) {
    runtime::Launch launch(result.device(), runtime::Overlap::WhenDisjoint);
    const int64_t count =
        std::min({most, launch.step_for(features, flops, kPackRows), features - first});
    Multiplier(launch, ready).run(result, {first, count});
    first += count;
    launch.finish();
  }
}

}  // namespace gpuops::ops::int8
