#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include <bit>

#include "bridge/resident.h"
#include "ops/checks.h"
#include "ops/int8/packed.h"
#include "ops/registration.h"

namespace gpuops::ops::int8 {
namespace {

using bridge::Address;
using bridge::Layout;
using bridge::tuned;

constexpr const char* kOp = "quantize_pack_int8";

struct SumParameters {
  Tiles tiles;
  Address sums;
  uint64_t sums_stride;
};

// See the constants of shaders/int8/quantize_pack_int8.comp.
struct Plan {
  uint32_t threads;
  uint32_t group_rows;
  uint32_t lanes;
  uint32_t held;
  bool sums;
};

Plan plan_rows(const bridge::DeviceInfo& device, const Tensor& x, int64_t rows, int64_t coop_k) {
  const int64_t vectors = ceil_div(x.size(-1) * x.element_size(), 16);
  const uint32_t tile_bytes = u32(coop_k * x.element_size());
  const bool sums = device.features.full_subgroups && std::has_single_bit(tile_bytes) &&
                    tile_bytes >= 16 && tile_bytes / 16 <= device.subgroup_size;
  const uint32_t lanes = sums ? tile_bytes / 16 : 4;
  // A few rows wait mostly for the kernel's code, which grows with what a thread holds.
  const bool brief = device.is_software() || rows <= 64;
  const int64_t most_held = tuned("quantize.most_held", brief ? 2 : vectors <= 1024 ? 5 : 8);
  // Enough threads to hold a row in registers.
  const int64_t row_threads =
      std::max<int64_t>(lanes, std::bit_ceil(u32(ceil_div(vectors, most_held))));
  const int64_t held = std::clamp<int64_t>(ceil_div(vectors, row_threads), 2, most_held);
  // More rows make the writes to a tile adjoin, and leave fewer workgroups to take turns.
  const bool roomy = held > 5 || (held == 4 && row_threads <= 128);
  const int64_t group_rows = tuned("quantize.rows", roomy ? 4 : 2);
  const int64_t wanted = std::max<int64_t>(group_rows * row_threads, 256);
  const uint32_t threads = workgroup_size(device, wanted, device.is_software() ? 64 : 1024);
  return {threads, u32(std::max<int64_t>(1, threads / row_threads)), lanes, u32(held), sums};
}

void check_per_row(const Checker& check, const char* name, const OptionalTensor& given,
                   const c10::SymInt& rows) {
  if (!given) return;
  check.floating(name, *given);
  if (!TORCH_GUARD_OR_FALSE(given->sym_numel().sym_eq(1))) check.shape(name, *given, {rows});
}

Tensor as_float32(const OptionalTensor& tensor) {
  return tensor ? tensor->to(at::kFloat) : Tensor();
}

template <bool kMeta>
std::tuple<Tensor, Tensor, Tensor, Tensor> quantize(const Tensor& x, const OptionalTensor& scale,
                                                    const OptionalTensor& offset, int64_t coop_m,
                                                    int64_t coop_k, bool symmetric) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Checker check(kOp, "x", x);
  check.floating("x", x);
  TORCH_CHECK(x.dim() >= 1, kOp, ": expected x to have shape [..., K], got a scalar");
  check_tile(kOp, coop_m, coop_k);
  TORCH_CHECK(scale || !offset, kOp, ": expected a scale with the offset, got None");
  TORCH_CHECK(!symmetric || !offset, kOp, ": expected no offset with symmetric=True, got one");
  c10::SymInt rows = 1;
  for (const c10::SymInt& size : x.sym_sizes().slice(0, x.dim() - 1)) rows *= size;
  check_per_row(check, "scale", scale, rows);
  check_per_row(check, "offset", offset, rows);
  if (!kMeta) {
    check.dimension("rows", rows.expect_int());
    check.dimension("columns", x.size(-1));
  }

  const auto empty = [&](c10::SymIntArrayRef sizes, at::ScalarType dtype) {
    return kMeta ? at::empty_symint(sizes, x.options().dtype(dtype))
                 : bridge::empty_beside(x, C10_AS_INTARRAYREF_SLOW(sizes), dtype);
  };
  const c10::SymInt row_tiles = tiles_for(rows, coop_m);
  const c10::SymInt column_tiles = tiles_for(x.sym_size(-1), coop_k);
  const Packed packed{.data = empty({row_tiles, column_tiles, coop_m, coop_k}, at::kChar),
                      .sums = empty({column_tiles, row_tiles * coop_m}, at::kInt),
                      .scale = empty({rows}, at::kFloat),
                      .offset = empty({rows}, at::kFloat)};
  if (!kMeta) {
    const Tensor given_scale = as_float32(scale);
    const Tensor given_offset = as_float32(offset);
    bridge::Launch launch(x.device());
    record_quantize(launch, x, given_scale, given_offset, symmetric, packed);
    launch.finish();
  }
  return {packed.data, packed.sums, packed.scale, packed.offset};
}

}  // namespace

void dispatch_quantize(bridge::Launch& launch, const Tensor& x, Scales mode,
                       const QuantizeParameters& p) {
  const Tiles& tiles = p.tiles;
  const Plan plan = plan_rows(launch.device(), x, p.rows, tiles.tile_columns);
  const int64_t row_bytes = x.size(-1) * x.element_size();
  const bool exact = row_bytes == int64_t{16} * plan.held * (plan.threads / plan.group_rows) &&
                     p.columns % tiles.tile_columns == 0;
  launch.dispatch({kOp,
                   plan.threads,
                   {float_type(x), 0, static_cast<uint32_t>(mode), tiles.tile_columns,
                    plan.group_rows, plan.lanes, plan.held, plan.sums,
                    has_whole_vectors(p.x, row_bytes), tiles.tile_rows, exact}},
                  p, ceil_div(tiles.padded_rows, plan.group_rows));
  if (plan.sums) return;
  const uint32_t threads = workgroup_size(launch.device(), 64, 64);
  launch.dispatch({"int8_tile_sums", threads}, SumParameters{tiles, p.sums, p.sums_stride},
                  int64_t{ceil_div(tiles.padded_rows, threads)} * tiles.column_tiles);
}

void record_quantize(bridge::Launch& launch, const Tensor& x, const Tensor& scale,
                     const Tensor& offset, bool symmetric, const Packed& packed) {
  const int64_t rows = packed.scale.numel();
  const bridge::View input = bridge::read(x, Layout::Rows);
  const bridge::View data = bridge::write(packed.data);
  const bridge::View sums = bridge::write(packed.sums, Layout::Strided);
  const Scales mode = scale.defined() ? Scales::Given
                      : symmetric     ? Scales::Symmetric
                                      : Scales::FromRange;
  const auto stride_of = [](const Tensor& given) {
    return given.defined() && given.numel() > 1 ? 4U : 0U;
  };

  const Address scales = launch.dense(bridge::write(packed.scale));
  const Address offsets = launch.dense(bridge::write(packed.offset));
  const Address given_scales = launch.dense(bridge::read(scale));
  const Address given_offsets = launch.dense(bridge::read(offset));
  const auto quantize_chunk = [&](bridge::Chunk chunk) {
    const Tiles tiles = bind_tiles(launch, data, chunk);
    const bridge::Strided chunk_sums =
        launch.strided(sums.narrow(1, chunk.first, tiles.padded_rows));
    const QuantizeParameters p{.x = launch.rows(input, chunk),
                               .tiles = tiles,
                               .sums = chunk_sums.address,
                               .sums_stride = static_cast<uint64_t>(chunk_sums.strides[0] * 4),
                               .scale = scales + chunk.first * 4,
                               .offset = offsets + chunk.first * 4,
                               .given_scale = given_scales + chunk.first * stride_of(scale),
                               .given_offset = given_offsets + chunk.first * stride_of(offset),
                               .given_scale_stride = stride_of(scale),
                               .given_offset_stride = stride_of(offset),
                               .rows = u32(chunk.count),
                               .columns = u32(x.size(-1))};
    dispatch_quantize(launch, x, mode, p);
  };
  launch.for_chunks(rows, {input, data, sums}, quantize_chunk, {.multiple = packed.data.size(2)});
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "quantize_pack_int8(Tensor x, Tensor? scale=None, Tensor? offset=None, *, int coop_m=64, "
      "int coop_k=32, bool symmetric=False) -> (Tensor, Tensor, Tensor, Tensor)");
  // Like a cast to an integer type, it takes any input and its results carry no gradient.
  implement(m, kOp, &quantize<false>, &quantize<true>, torch::CppFunction::makeFallthrough());
}

}  // namespace gpuops::ops::int8
