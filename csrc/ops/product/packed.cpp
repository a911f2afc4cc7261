// Binds packed weights, and cuts their products into pieces.
#include "ops/product/packed.h"

#include "ops/memory/op.h"
#include "ops/product/op.h"

namespace gpuops::ops::product {
namespace {

using runtime::Chunk;

// Even a view of the whole would show in decoding.
Tensor part_of(const Tensor& tensor, int64_t dim, Chunk chunk) {
  const bool whole = !tensor.defined() || chunk.count == tensor.size(dim);
  return whole ? tensor : tensor.narrow(dim, chunk.first, chunk.count);
}

Tensor as_matrix(const Tensor& tensor) {
  return as_rows(tensor.is_contiguous() ? tensor : readable(tensor));
}

}  // namespace

Tensor as_rows(const Tensor& tensor) {
  const int64_t rows = c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1));
  return tensor.dim() == 2 ? tensor : tensor.reshape({rows, tensor.size(-1)});
}

Packed Packed::part(Chunk rows) const {
  const Chunk bands{rows.first / packing.band, ceil_div(rows.count, packing.band)};
  return {packing,
          part_of(codes, 0, bands),
          {part_of(terms[0], 0, rows), part_of(terms[1], 0, rows)},
          columns};
}

Packed Packed::aligned() const {
  const auto at_multiple = [](const Tensor& field, uintptr_t bytes) {
    return reinterpret_cast<uintptr_t>(field.const_data_ptr()) % bytes == 0 ? field : field.clone();
  };
  // Terms that are stored as bytes are read in words.
  const bool are_bytes = terms[0].element_size() == 1;
  return {packing,
          at_multiple(codes, 16),
          {are_bytes ? at_multiple(terms[0], 4) : terms[0], terms[1]},
          columns};
}

Weight Packed::bind(runtime::Launch& launch, runtime::Access access) const {
  const auto address = [&](const Tensor& field) {
    return launch.dense(access == runtime::Access::Read ? runtime::read(field)
                                                        : runtime::write(field));
  };
  return {address(codes),
          {address(terms[0]), address(terms[1])},
          u32(round_up(columns.expect_int(), packing.group)),
          u32(packing.group),
          u32(packing.band)};
}

void launch_dequantize(const Packed& given, const Tensor& result) {
  if (result.numel() == 0) return;
  const Packed weight = given.aligned();
  const runtime::View floats = runtime::write(result);
  const int64_t items = 16 / floats.item_size;
  const int64_t vectors = ceil_div(result.size(1), items);
  runtime::Launch launch(result.device(), runtime::Overlap::WhenDisjoint);
  const auto kernel = shader::dequantize({.THREADS = workgroup_size(launch.device(), 256),
                                          .TYPE = float_type(result),
                                          .ALIGNED = result.size(1) % items == 0,
                                          .FORMAT = weight.packing.format,
                                          .RUN = weight.packing.run(items)});
  const auto dequantize_chunk = [&](Chunk rows) {
    launch.dispatch(kernel,
                    {.weight = weight.part(rows).bind(launch),
                     .result = launch.dense(floats.narrow(0, rows.first, rows.count)),
                     .rows = u32(rows.count),
                     .columns = u32(result.size(1))},
                    ceil_div(rows.count * vectors, kernel.THREADS));
  };
  launch.for_chunks(result.size(0), {runtime::read(weight.codes), floats}, dequantize_chunk,
                    {.multiple = weight.packing.band, .max_rows = ceil_div(kGiB, vectors)});
  launch.finish();
}

void multiply_packed(const Tensor& result, const Tensor& a, const Packed& weight, bool linear,
                     const Tensor& bias, bool may_quantize_a) {
  if (result.numel() == 0) return;
  const Tensor rows = as_matrix(a);
  const Tensor results = result.view({-1, result.size(-1)});
  // Each piece can be staged, and for torch's product its float copy is small beside a model.
  const int64_t columns = weight.columns.expect_int();
  const int64_t row_bytes = std::max<int64_t>(columns, 1) * (a.is_cuda() ? a.element_size() : 1);
  const int64_t most = tuned("dequantized_bytes", 256 * kMiB) / row_bytes;
  const auto weight_pieces = pieces(a.device(), weight.rows(), columns, most, weight.packing.band);
  for (const Chunk own : pieces(a.device(), rows.size(0), std::max(columns, weight.rows()))) {
    const Tensor input = part_of(rows, 0, own);
    const Tensor output = part_of(results, 0, own);
    ProductSum sum(output, linear ? 1 : std::ssize(weight_pieces));
    for (const Chunk piece : weight_pieces) {
      const PackedOperand b{weight.part(piece), linear, may_quantize_a};
      linear ? multiply(part_of(output, 1, piece), input, b, part_of(bias, 0, piece))
             : sum.add(part_of(input, 1, piece), b);
    }
  }
}

}  // namespace gpuops::ops::product
