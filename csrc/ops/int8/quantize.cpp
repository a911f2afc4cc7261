#include "ops/checks.h"
#include "ops/int8/packed.h"
#include "ops/memory/op.h"
#include "ops/registration.h"

namespace gpuops::ops::int8 {
namespace {

using runtime::Layout;

constexpr const char* kOp = "quantize_pack_int8";

void check_per_row(const Checker& check, const char* name, const OptionalTensor& given,
                   const c10::SymInt& rows) {
  if (!given) return;
  check.floating(name, *given);
  if (!TORCH_GUARD_OR_FALSE(given->sym_numel().sym_eq(1))) check.shape(name, *given, {rows});
}

Tensor as_float32(const OptionalTensor& tensor) {
  return tensor ? tensor->to(at::kFloat) : Tensor();
}

std::pair<c10::SymInt, c10::SymInt> matrix_shape(const Tensor& x, std::string_view layout,
                                                 std::optional<c10::SymInt> columns) {
  if (layout == "rows") {
    TORCH_CHECK(!columns, kOp, ": expected columns only with layout='c4', got it with 'rows'");
    c10::SymInt rows = 1;
    for (const c10::SymInt& size : x.sym_sizes().slice(0, x.dim() - 1)) rows *= size;
    return {rows, x.sym_size(-1)};
  }
  TORCH_CHECK(layout == "c4", kOp, ": expected layout to be 'rows' or 'c4', got '", layout, "'");
  TORCH_CHECK(x.dim() == 3 && x.sym_size(2) == 4, kOp,
              ": expected x to have shape [ceil(K / 4), M, 4] with layout='c4', got ",
              x.sym_sizes());
  const c10::SymInt most = x.sym_size(0) * 4;
  const c10::SymInt given = std::move(columns).value_or(most);
  TORCH_SYM_CHECK(given.sym_le(most).sym_and(given.sym_gt(most - 4)).sym_and(given.sym_ge(0)), kOp,
                  ": expected columns to end in the last of x's ", x.sym_size(0), " quads, got ",
                  given);
  return {x.sym_size(1), given};
}

bool has_whole_quads(const Tensor& x) {
  const auto address = reinterpret_cast<uintptr_t>(x.const_data_ptr());
  return x.stride(2) == 1 && (x.stride(0) | x.stride(1)) % 4 == 0 &&
         address % (4 * x.element_size()) == 0;
}

// The rows' first quads, and the bytes from one quad of a row to the next.
std::pair<runtime::Rows, uint64_t> bind_c4(runtime::Launch& launch, const runtime::View& x,
                                           runtime::Chunk rows) {
  const runtime::Strided bound = launch.strided(x.narrow(1, rows.first, rows.count));
  return {{.address = bound.address,
           .row_stride = static_cast<uint64_t>(bound.strides[1] * x.item_size),
           .run_length = UINT32_MAX},
          static_cast<uint64_t>(bound.strides[0] * x.item_size)};
}

template <bool kMeta>
std::tuple<Tensor, Tensor, Tensor, Tensor> quantize(const Tensor& x, const OptionalTensor& scale,
                                                    const OptionalTensor& offset, int64_t coop_m,
                                                    int64_t coop_k, bool symmetric,
                                                    std::string_view layout,
                                                    std::optional<c10::SymInt> c4_columns) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Checker check(kOp, "x", x);
  check.floating("x", x);
  TORCH_CHECK(x.dim() >= 1, kOp, ": expected x to have shape [..., K], got a scalar");
  check_tile(kOp, coop_m, coop_k);
  TORCH_CHECK(scale || !offset, kOp, ": expected a scale with the offset, got None");
  TORCH_CHECK(!symmetric || !offset, kOp, ": expected no offset with symmetric=True, got one");
  const auto [rows, columns] = matrix_shape(x, layout, std::move(c4_columns));
  check_per_row(check, "scale", scale, rows);
  check_per_row(check, "offset", offset, rows);
  if (!kMeta) {
    check.dimension("rows", rows.expect_int());
    check.dimension("columns", columns.expect_int());
  }

  const auto empty = [&](c10::SymIntArrayRef sizes, at::ScalarType dtype) {
    return result_beside<kMeta>(x, sizes, dtype);
  };
  const c10::SymInt row_tiles = tiles_for(rows, coop_m);
  const c10::SymInt column_tiles = tiles_for(columns, coop_k);
  const Packed packed{.data = empty({row_tiles, column_tiles, coop_m, coop_k}, at::kChar),
                      .sums = empty({column_tiles, row_tiles * coop_m}, at::kInt),
                      .scale = empty({rows}, at::kFloat),
                      .offset = empty({rows}, at::kFloat)};
  if (!kMeta) {
    const Tensor given_scale = as_float32(scale);
    const Tensor given_offset = as_float32(offset);
    const bool c4 = layout == "c4";
    const Tensor source =
        c4 && !has_whole_quads(x) ? readable(x).clone(at::MemoryFormat::Contiguous) : x;
    runtime::Launch launch(x.device());
    record_quantize(launch, source, given_scale, given_offset, symmetric, packed,
                    c4 ? std::optional(columns.expect_int()) : std::nullopt);
    launch.finish();
  }
  return {packed.data, packed.sums, packed.scale, packed.offset};
}

}  // namespace

void dispatch_quantize(runtime::Launch& launch, uint32_t type, uint32_t scales,
                       const packing::QuantizeParameters& p, bool c4) {
  const packing::Tiles& tiles = p.tiles;
  auto kernel = plan_quantize(launch.device(), type, p.rows, p.columns, tiles.tile_columns, c4,
                              scales == packing::GIVEN);
  kernel.SCALES = scales;
  kernel.TILE_ROWS = tiles.tile_rows;
  kernel.WHOLE_VECTORS =
      has_whole_vectors(c4 ? runtime::Rows{} : p.x, p.columns * item_bytes(type));
  const int64_t batch_bytes = int64_t{16} * kernel.HELD * kernel.THREADS / kernel.GROUP_ROWS;
  const int64_t row_bytes = item_bytes(type) * tiles.column_tiles * tiles.tile_columns;
  const int64_t across = scales == packing::GIVEN ? ceil_div(row_bytes, batch_bytes) : 1;
  launch.dispatch(kernel, p,
                  ceil_div(tiles.padded_rows, kernel.GROUP_ROWS) * std::max<int64_t>(across, 1));
  if (kernel.SUMS) return;
  const uint32_t threads = workgroup_size(launch.device(), 64);
  launch.dispatch(packing::int8_tile_sums({.THREADS = threads}),
                  {.tiles = tiles, .sums = p.sums, .sums_stride = p.sums_stride},
                  int64_t{ceil_div(tiles.padded_rows, threads)} * tiles.column_tiles);
}

void record_quantize(runtime::Launch& launch, const Tensor& x, const Tensor& scale,
                     const Tensor& offset, bool symmetric, const Packed& packed,
                     std::optional<int64_t> c4_columns) {
  const int64_t rows = packed.scale.numel();
  // With no columns there is nothing to lay out.
  const bool c4 = c4_columns.value_or(0) > 0;
  const runtime::View input = runtime::read(x, c4_columns ? Layout::Strided : Layout::Rows);
  const runtime::View data = runtime::write(packed.data);
  const runtime::View sums = runtime::write(packed.sums, Layout::Strided);
  const uint32_t mode = scale.defined() ? packing::GIVEN
                        : symmetric     ? packing::SYMMETRIC
                                        : packing::FROM_RANGE;
  const auto stride_of = [](const Tensor& given) {
    return given.defined() && given.numel() > 1 ? 4U : 0U;
  };

  const Address scales = launch.dense(runtime::write(packed.scale));
  const Address offsets = launch.dense(runtime::write(packed.offset));
  const Address given_scales = launch.dense(runtime::read(scale));
  const Address given_offsets = launch.dense(runtime::read(offset));
  const auto quantize_chunk = [&](runtime::Chunk chunk) {
    const packing::Tiles tiles = bind_tiles(launch, data, chunk);
    const runtime::Strided chunk_sums =
        launch.strided(sums.narrow(1, chunk.first, tiles.padded_rows));
    const auto [floats, quad_stride] = c4_columns
                                           ? bind_c4(launch, input, chunk)
                                           : std::pair(launch.rows(input, chunk), uint64_t{0});
    const packing::QuantizeParameters p{
        .x = floats,
        .quad_stride = quad_stride,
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
        .columns = u32(c4_columns.value_or(x.size(-1)))};
    dispatch_quantize(launch, float_type(x), mode, p, c4);
  };
  launch.for_chunks(rows, {input, data, sums}, quantize_chunk, {.multiple = packed.data.size(2)});
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "quantize_pack_int8(Tensor x, Tensor? scale=None, Tensor? offset=None, *, int coop_m=64, "
      "int coop_k=32, bool symmetric=False, str layout=\"rows\", SymInt? columns=None) -> (Tensor, "
      "Tensor, Tensor, Tensor)");
  // Like a cast to an integer type, it takes any input and its results carry no gradient.
  implement<&quantize<false>, &quantize<true>>(m, kOp, torch::CppFunction::makeFallthrough());
}

}  // namespace gpuops::ops::int8
