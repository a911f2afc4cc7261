// The int8 format as the product's decoder takes it, and dequantize_int8.
#include "ops/int8/packed.h"
#include "ops/registration.h"

namespace gpuops::ops::int8 {
namespace {

product::Packed describe(const Checker& check, at::TensorList fields, const c10::SymInt& columns) {
  const auto& [data, partial_sums, scale, offset] =
      std::tie(fields.at(0), fields.at(1), fields.at(2), fields.at(3));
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
  return {{INT8_TILES, 16, coop_k, coop_m}, data, {scale, offset}, columns};
}

template <bool kMeta>
Tensor dequantize(const Tensor& data, const Tensor& partial_sums, const Tensor& scale,
                  const Tensor& offset, c10::SymInt columns, std::optional<at::ScalarType> dtype) {
  const Checker check("dequantize_int8", "data", data);
  return product::dequantize(check, describe(check, {data, partial_sums, scale, offset}, columns),
                             dtype, kMeta);
}

}  // namespace

const product::Format kFormat("int8", "scale or offset", describe);

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "dequantize_int8(Tensor data, Tensor partial_sums, Tensor scale, Tensor offset, "
      "SymInt columns, ScalarType? dtype=None) -> Tensor");
  implement<&dequantize<false>, &dequantize<true>>(m, "dequantize_int8");
}

}  // namespace gpuops::ops::int8
