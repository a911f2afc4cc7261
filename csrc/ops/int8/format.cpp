#include <ATen/ops/empty.h>

#include "interop/resident.h"
#include "ops/checks.h"
#include "ops/int8/packed.h"
#include "ops/registration.h"

namespace gpuops::ops::int8 {
namespace {

constexpr const char* kOp = "dequantize_int8";

template <bool kMeta>
Tensor dequantize(const Tensor& data, const Tensor& partial_sums, const Tensor& scale,
                  const Tensor& offset, c10::SymInt columns, std::optional<at::ScalarType> dtype) {
  const Checker check(kOp, "data", data);
  check_packed(check, {data, partial_sums, scale, offset}, columns);
  const at::ScalarType type = dtype.value_or(at::kFloat);
  TORCH_CHECK(is_float_type(type), kOp, ": expected dtype to be float32, float16 or bfloat16, got ",
              dtype_name(type));
  if (kMeta) return at::empty_symint({scale.sym_size(0), columns}, data.options().dtype(type));
  check.dimension("rows", scale.size(0));
  check.dimension("columns", columns.expect_int());
  Tensor result = interop::empty_beside(data, {scale.size(0), columns.expect_int()}, type);
  launch_dequantize(data, scale, offset, result);
  return result;
}

}  // namespace

void launch_dequantize(const Tensor& codes, const Tensor& scale, const Tensor& offset,
                       const Tensor& result) {
  if (result.numel() == 0) return;
  // The kernel reads codes a word at a time.
  const bool aligned = reinterpret_cast<uintptr_t>(codes.const_data_ptr()) % 4 == 0;
  const Tensor words = aligned ? codes : codes.clone();
  const runtime::View data = runtime::read(words);
  const runtime::View rows = runtime::write(result);
  const int64_t columns = result.size(1);

  runtime::Launch launch(codes.device());
  const uint32_t threads = workgroup_size(launch.device(), ceil_div(columns, 4), 256);
  const int64_t row_groups = ceil_div(columns, int64_t{4} * threads);
  const Address scales = launch.dense(runtime::read(scale));
  const Address offsets = launch.dense(runtime::read(offset));
  const auto dequantize_chunk = [&](runtime::Chunk chunk) {
    const packing::DequantizeParameters parameters{
        .tiles = bind_tiles(launch, data, chunk),
        .scale = scales + chunk.first * 4,
        .offset = offsets + chunk.first * 4,
        .result = launch.dense(rows.narrow(0, chunk.first, chunk.count)),
        .rows = u32(chunk.count),
        .columns = u32(columns),
        .row_groups = u32(row_groups)};
    launch.dispatch(packing::dequantize_int8({.THREADS = threads, .TYPE = float_type(result)}),
                    parameters, chunk.count * row_groups);
  };
  launch.for_chunks(result.size(0), {data, rows}, dequantize_chunk, {.multiple = codes.size(2)});
  launch.finish();
}

void check_packed(const Checker& check, const Packed& packed, const c10::SymInt& columns) {
  const auto& [data, partial_sums, scale, offset] = packed;
  check.dtype("data", data, at::kChar);
  check.dtype("partial_sums", partial_sums, at::kInt);
  check.dtype("scale", scale, at::kFloat);
  check.dtype("offset", offset, at::kFloat);
  TORCH_CHECK(data.dim() == 4 && scale.dim() == 1, check.op(),
              ": expected data to have 4 dimensions and scale 1, got shapes ", data.sym_sizes(),
              " and ", scale.sym_sizes());
  TORCH_SYM_CHECK(columns.sym_ge(0), check.op(), ": expected columns of 0 or more, got ", columns);
  const int64_t coop_m = data.sym_size(2).guard_int(__FILE__, __LINE__);
  const int64_t coop_k = data.sym_size(3).guard_int(__FILE__, __LINE__);
  check_tile(check.op(), coop_m, coop_k);
  const c10::SymInt row_tiles = tiles_for(scale.sym_size(0), coop_m);
  const c10::SymInt column_tiles = tiles_for(columns, coop_k);
  check.shape("offset", offset, scale.sym_sizes());
  check.shape("data", data, {row_tiles, column_tiles, coop_m, coop_k});
  check.shape("partial_sums", partial_sums, {column_tiles, row_tiles * coop_m});
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "dequantize_int8(Tensor data, Tensor partial_sums, Tensor scale, Tensor offset, "
      "SymInt columns, ScalarType? dtype=None) -> Tensor");
  implement<&dequantize<false>, &dequantize<true>>(m, kOp);
}

}  // namespace gpuops::ops::int8
