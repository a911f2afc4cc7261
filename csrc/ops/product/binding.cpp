#include "ops/product/binding.h"

#include "ops/checks.h"

namespace gpuops::ops::product {
namespace {

Bound bound_at(const runtime::Strided& place, const Matrices& matrices) {
  Bound bound{.address = place.address, .item_size = matrices.item_size};
  for (const size_t d : {kBatch, kRow, kColumn}) {
    bound.strides[d] = matrices.sizes[d] == 1 ? 0 : place.strides[d];
    TORCH_CHECK(std::max(matrices.sizes[d], d == kBatch ? 0 : bound.strides[d]) < kMaxDimension,
                "gpuops: a matrix product's sizes and strides must be below ", kMaxDimension,
                ", got sizes ", at::IntArrayRef(matrices.sizes), " and strides ",
                at::IntArrayRef(matrices.strides), "; split the matrix");
  }
  return bound;
}

}  // namespace

Bound bind(runtime::Launch& launch, Matrices matrices, bool may_copy) {
  if (may_copy) {
    for (const size_t d : {kBatch, kRow}) {
      if (matrices.strides[d] == 0) matrices.sizes[d] = 1;
    }
    return bound_at(launch.strided(matrices), matrices);
  }
  const auto place = launch.in_place(matrices);
  TORCH_CHECK(place, "gpuops: ", launch.device().name, " cannot address a matrix of ",
              matrices.bytes(),
              " bytes in one piece; if it is not that large, set GPUOPS_DISABLE=host_import");
  launch.declare(place->address, matrices.extent(), matrices.writes(), matrices.bytes());
  return bound_at(*place, matrices);
}

Bound bind_operand(runtime::Launch& launch, Matrices operand, bool packed) {
  const bool has_lines = operand.strides[kColumn] == 1 || operand.sizes[kColumn] == 1 ||
                         (!packed && !is_along_k(operand, kColumn));
  if (!has_lines) operand.layout = runtime::Layout::Dense;
  return bind(launch, operand, packed || !has_lines);
}

}  // namespace gpuops::ops::product
