#include "ops/product/few_rows.h"

#include "ops/linear_rows/linear.h"
#include "ops/product/binding.h"

namespace gpuops::ops::product {
namespace {

namespace rows = linear_rows;

bool has_lines_of_vectors(const Matrices& b) {
  const int64_t line_bytes = b.sizes[kColumn] > 1 ? b.strides[kColumn] * b.item_size : 0;
  const auto offsets =
      reinterpret_cast<uintptr_t>(b.data) | line_bytes | b.sizes[kRow] * b.item_size;
  return b.strides[kRow] == 1 && offsets % 16 == 0 && line_bytes <= UINT32_MAX;
}

}  // namespace

bool is_linear_of_few_rows(const Product& product, const Shape& shape) {
  if (shape.m > kFewRows || shape.k == 0 || shape.batched || shape.of_pixels ||
      shape.batches != 1 || !shape.a_along_k || !shape.b_along_k ||
      shape.grouping != shader::UNGROUPED || product.epilogue != shader::ADDED ||
      (product.addend && product.beta != 1)) {
    return false;
  }
  return shape.is_packed() ? shape.packing.run(8) == 8
                           : shape.k <= rows::kLongestFloatSum && has_lines_of_vectors(product.b);
}

void record_few_rows(runtime::Launch& launch, const Product& product, const Shape& shape) {
  const bool packed = product.packed.has_value();
  const rows::Shape own{shape.type, shape.m, shape.n, shape.k, shape.packing, shape.may_quantize_a};
  rows::Kernel kernel =
      rows::plan(launch.device(), own, rows::arithmetic_for(launch.device(), own));
  const Bound result = bind(launch, product.result, packed);
  const Bound a = bind_operand(launch, product.a, packed);
  const Bound addend = product.addend ? bind(launch, *product.addend, packed) : Bound();
  const Bound floats = packed ? Bound() : bind(launch, transposed(product.b), false);
  const Weight weight = packed
                            ? product.packed->weight.bind(launch)
                            : Weight{.codes = floats.address, .columns = u32(floats.strides[kRow])};
  kernel.FLOAT_RESULT = result.item_size != a.item_size;
  if (product.addend) kernel.ADDEND_TYPE = addend.item_size == 4 ? FLOAT32 : shape.type;
  Bound hidden;
  Bound up;
  const int64_t rank = product.adapter ? product.adapter->a.sizes[kColumn] : 0;
  if (product.adapter && rank > 0) {
    hidden = bind_operand(launch, product.adapter->a, true);
    up = bind_operand(launch, transposed(product.adapter->b), true);
    const int64_t steps = (hidden.strides[kRow] | up.strides[kRow] | rank) * a.item_size;
    kernel.ADAPTED = true;
    kernel.WHOLE_RANKS = (hidden.address | up.address | steps) % 16 == 0;
  }

  const auto multiply_columns = [&](runtime::Chunk columns) {
    rows::Linear linear(launch.device(), kernel,
                        {.part = {.codes = weight.codes,
                                  .terms = {weight.terms[0], weight.terms[1]},
                                  .result = result.at(0, 0, columns.first),
                                  .addend = addend.at(0, 0, columns.first),
                                  .first_row = u32(columns.first),
                                  .n = u32(columns.count),
                                  .result_row = u32(result.strides[kRow]),
                                  .result_column = u32(result.strides[kColumn]),
                                  .addend_row = u32(addend.strides[kRow]),
                                  .addend_column = u32(addend.strides[kColumn])},
                         .a = a.address,
                         .m = u32(shape.m),
                         .k = u32(shape.k),
                         .a_row = u32(a.strides[kRow]),
                         .line = weight.columns,
                         .alpha = product.alpha});
    linear.extras.adapters[0] = {hidden.address, up.at(0, columns.first, 0),
                                 u32(hidden.strides[kRow]), u32(up.strides[kRow]), u32(rank)};
    linear.dispatch(launch, runtime::Order::Independent);
  };
  launch.for_chunks(shape.n, {}, multiply_columns,
                    {.multiple = 64,
                     .flops = rows::flops_for(ceil_div(shape.m, kernel.TILE_M), shape.n, shape.k)});
}

}  // namespace gpuops::ops::product
