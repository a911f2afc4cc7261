// Chooses and dispatches int8_linear's kernels. See shaders/int8/linear.glsl.
#include <algorithm>
#include <bit>

#include "ops/int8/linear_op.h"
#include "ops/khr_product.h"

namespace gpuops::ops::int8 {
namespace {

using bridge::Address;
using bridge::Chunk;
using bridge::Layout;
using bridge::tuned;

constexpr uint32_t kLeastKhrStep = 64;  // the padded rows must hold one

struct Operand {
  Address codes;
  Address sums;
  Address scale;
  Address offset;
};

struct Parameters {
  Operand x;
  Operand w;
  bridge::Rows floats;
  Address bias;
  Address result;
  uint32_t result_stride;
  uint32_t m;
  uint32_t n;
  uint32_t k;
};

struct SumParameters {
  Address partial_sums;
  uint64_t stride;
  Address totals;
  uint32_t row_tiles;
  uint32_t column_tiles;
};

struct Plan {
  bridge::Kernel kernel;  // without the constants that all the kernels share
  uint32_t tile_m;
  uint32_t tile_n;
  bool own_sums = false;
  bool quantizes = false;
};

Plan plan_rows(const bridge::DeviceInfo& device, const Parameters& p, bool floating, bool dot,
               int64_t item_size) {
  const bool software = device.is_software();
  const uint32_t rows = std::min(std::bit_ceil(p.m), 8U);
  // Each workgroup quantizes x for itself, so there are no more of them than fill a GPU.
  const uint32_t wanted = software ? 16 : std::clamp(std::bit_floor(p.n / 128), 8U, 64U);
  const uint32_t threads = workgroup_size(device, 1024,
                                          tuned("int8.threads", software      ? 32
                                                                : wanted < 64 ? 256
                                                                              : 512));
  const uint32_t columns = std::min(u32(tuned("int8.n", wanted)), threads / 2);
  const uint32_t staged_vectors = round_up(ceil_div(p.k, 16), 64);
  const bool quantizes = floating && p.k > 0 && p.m <= tuned("int8.fused_rows", software ? 0 : 4) &&
                         rows * staged_vectors * 16 + 4 * kKiB <= device.max_shared_bytes;
  Plan plan{
      {dot ? "int8_linear_rows_dot" : "int8_linear_rows", threads}, rows, columns, true, quantizes};
  plan.kernel.set_from(7,
                       {u32(tuned("int8.held", software ? 1 : 4)), quantizes ? staged_vectors : 0,
                        quantizes && has_whole_vectors(p.floats, p.k * item_size)});
  return plan;
}

Plan plan_khr(const bridge::DeviceInfo& device, const Parameters& p) {
  const vulkan::MatrixShape shape = device.int8_shape;
  // Lavapipe takes many seconds to compile more matrices.
  const bool roomy = !device.is_software() && device.max_shared_bytes >= 32 * kKiB;
  const uint32_t span = roomy ? 4 : 2;
  KhrProduct product{shape};
  Plan plan{{"int8_linear_khr"}, 2 * span * shape.m, 2 * span * shape.n};
  const bool spacious = roomy && device.max_shared_bytes >= 48 * kKiB;
  uint32_t tile_k = spacious ? 128 : kLeastKhrStep;
  if (p.m <= span * shape.m) {
    // A narrow tile and long steps keep much of the weight in flight.
    const bool wide = spacious && p.n >= 8192 && device.max_threads >= 8 * device.subgroup_size;
    product = {shape, 1, wide ? 4U : 2U, 2};
    plan = {plan.kernel, std::max(shape.m, std::bit_ceil(p.m)), product.grid_n * shape.n, true};
    tile_k = wide && p.m <= 16 ? 512 : roomy ? 256 : kLeastKhrStep;
  }
  if (device.is_software()) tile_k = std::max<uint32_t>(kPackColumns, product.ways * shape.k);
  tile_k = std::min(u32(tuned("int8.k", tile_k)), std::bit_floor(round_up(p.k, kPackColumns)));
  // The padding makes a narrow tile whole.
  const bool whole = p.k % tile_k == 0 && (plan.own_sums || p.m % plan.tile_m == 0) &&
                     p.n % plan.tile_n == 0 && p.result_stride % 4 == 0;
  plan.kernel.set_from(7, {tile_k});
  plan.kernel.set_from(KhrProduct::kWholeTilesId, {whole});
  product.configure(plan.kernel, device);
  return plan;
}

Plan plan_linear(const bridge::DeviceInfo& device, const Parameters& p, bool floating,
                 int64_t item_size) {
  // 1 allows dot products, and 2 matrices too. Lavapipe's matrices are the slower.
  const int64_t allowed = tuned("int8.extensions", device.is_software() ? 1 : 2);
  const bool dot = device.features.integer_dot && allowed > 0;
  const bool khr = allowed > 1 && p.k > kLeastKhrStep - kPackColumns &&
                   can_run_khr(device, "int8_linear_khr", device.int8_shape);
  if (p.m <= tuned("int8.few_rows", khr ? 4 : 16))
    return plan_rows(device, p, floating, dot, item_size);
  if (khr) return plan_khr(device, p);
  const uint32_t span =
      u32(tuned("int8.span", device.is_software() && device.max_threads >= 256 ? 4 : 8));
  Plan plan{{dot ? "int8_linear_tiles_dot" : "int8_linear_tiles",
             u32(kPackRows * kPackRows) / (span * span)},
            kPackRows,
            kPackRows};
  plan.kernel.set_from(7, {span});
  return plan;
}

// The kernels read codes a vector at a time.
Packed aligned(Packed packed) {
  if (packed.data.defined() && reinterpret_cast<uintptr_t>(packed.data.const_data_ptr()) % 16 != 0)
    packed.data = packed.data.clone();
  return packed;
}

class Multiplier {
 public:
  Multiplier(bridge::Launch& launch, const Linear& linear)
      : launch_(launch), linear_(linear), column_tiles_(ceil_div(linear.columns, kPackColumns)) {}

  // The result's `features` columns.
  void run(const Tensor& result, Chunk features) {
    const Operand w = bind(linear_.weight, features);
    const Address bias =
        linear_.bias.defined()
            ? launch_.dense(bridge::read(linear_.bias).narrow(0, features.first, features.count))
            : 0;
    const bool floating = linear_.x.defined();
    const bridge::View x =
        floating ? bridge::read(linear_.x, Layout::Rows) : bridge::read(linear_.packed_x.data);
    const bridge::View y =
        bridge::write(result, Layout::Rows).narrow(1, features.first, features.count);

    const auto multiply_chunk = [&](Chunk chunk) {
      const bridge::Rows out = launch_.rows(y, chunk);
      Parameters p{.w = w,
                   .floats = floating ? launch_.rows(x, chunk) : bridge::Rows{},
                   .bias = bias,
                   .result = out.address,
                   .result_stride = u32(static_cast<int64_t>(out.row_stride) / y.item_size),
                   .m = u32(chunk.count),
                   .n = u32(features.count),
                   .k = u32(linear_.columns)};
      Plan plan = plan_linear(launch_.device(), p, floating, y.item_size);
      if (!plan.own_sums) p.w.sums = row_sums(linear_.weight, features);
      if (!floating) {
        p.x = bind(linear_.packed_x, chunk);
        if (!plan.own_sums) p.x.sums = row_sums(linear_.packed_x, chunk);
      } else if (!plan.quantizes) {
        p.x = quantize(p, !plan.own_sums);
      }
      plan.kernel.set_from(1, {float_type(result), launch_.device().features.native_half,
                               float_type(linear_.bias), plan.tile_m, plan.tile_n, plan.own_sums});
      launch_.dispatch(plan.kernel, p,
                       int64_t{ceil_div(p.m, plan.tile_m)} * ceil_div(p.n, plan.tile_n));
    };
    // Keeps a chunk's codes, and its results, under 1 GiB.
    const int64_t max_rows = kGiB / std::max(linear_.columns, result.size(1) * y.item_size);
    launch_.for_chunks(
        result.size(0), {x, y}, multiply_chunk,
        {.multiple = kPackRows,
         .max_rows = std::clamp<int64_t>(max_rows, 1, 1 << 22),
         .flops = static_cast<double>(y.numel()) * static_cast<double>(linear_.columns)});
  }

 private:
  // With no columns nothing is read, but lavapipe loads even in a loop that it does not enter.
  Address valid(Address address) {
    return address != 0 ? address : launch_.scratch(kPackRows * kPackColumns);
  }

  Operand bind(const Packed& packed, Chunk rows) {
    const auto per_row = [&](const Tensor& values) {
      return launch_.dense(bridge::read(values).narrow(0, rows.first, rows.count));
    };
    return {.codes = valid(bind_tiles(launch_, bridge::read(packed.data), rows).data),
            .scale = per_row(packed.scale),
            .offset = per_row(packed.offset)};
  }

  Address row_sums(const Packed& packed, Chunk rows) {
    const int64_t padded_rows = round_up(rows.count, kPackRows);
    const bridge::Rows partial =
        launch_.rows(bridge::read(packed.sums, Layout::Rows).narrow(1, rows.first, padded_rows),
                     {0, column_tiles_});
    return row_sums(valid(partial.address), partial.row_stride, padded_rows);
  }

  Address row_sums(Address partial_sums, uint64_t stride, int64_t padded_rows) {
    const SumParameters p{partial_sums, stride, launch_.scratch(padded_rows * 4),
                          u32(padded_rows / kPackRows), u32(column_tiles_)};
    const bridge::DeviceInfo& device = launch_.device();
    launch_.dispatch(
        {"int8_row_sums", workgroup_size(device, 1024, device.is_software() ? 64 : 1024)}, p,
        p.row_tiles);
    return p.totals;
  }

  Operand quantize(const Parameters& p, bool with_sums) {
    const int64_t padded_rows = round_up<int64_t>(p.m, kPackRows);
    const QuantizeParameters q{
        .x = p.floats,
        .tiles = {launch_.scratch(padded_rows * column_tiles_ * kPackColumns), kPackRows,
                  kPackColumns, u32(column_tiles_), u32(padded_rows)},
        .sums = launch_.scratch(padded_rows * column_tiles_ * 4),
        .sums_stride = static_cast<uint64_t>(padded_rows * 4),
        .scale = launch_.scratch(padded_rows * 4),
        .offset = launch_.scratch(padded_rows * 4),
        .rows = p.m,
        .columns = p.k};
    dispatch_quantize(launch_, linear_.x, Scales::FromRange, q);
    return {q.tiles.data, with_sums ? row_sums(q.sums, q.sums_stride, padded_rows) : 0, q.scale,
            q.offset};
  }

  bridge::Launch& launch_;
  const Linear& linear_;
  int64_t column_tiles_;
};

}  // namespace

void launch_linear(const Linear& linear, const Tensor& result) {
  const Linear ready{linear.x, aligned(linear.packed_x), aligned(linear.weight), linear.columns,
                     linear.bias};
  // A huge weight goes in pieces, each of which can be staged.
  const int64_t step = round_up(
      tuned("int8.weight_bytes", kGiB - 16 * kMiB) / std::max<int64_t>(linear.columns, 256),
      kPackRows);
  for (int64_t first = 0; first < result.size(1); first += step) {
    bridge::Launch launch(result.device());
    Multiplier(launch, ready).run(result, {first, std::min(step, result.size(1) - first)});
    launch.finish();
  }
}

}  // namespace gpuops::ops::int8
