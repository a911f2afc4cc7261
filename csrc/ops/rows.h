// Tensors as rows along their last dimension, and results that lie beside an input.
#pragma once

#include <ATen/ops/empty.h>

#include "interop/resident.h"
#include "ops/checks.h"

namespace gpuops::ops {

inline bool has_whole_vectors(const runtime::Rows& rows, int64_t row_bytes = 0) {
  return (rows.address | rows.row_stride | rows.run_stride | row_bytes) % 16 == 0;
}

inline runtime::View read_rows(const Tensor& tensor) {
  const bool scalar = tensor.defined() && tensor.dim() == 0;
  return runtime::read(scalar ? tensor.view({1}) : tensor, runtime::Layout::Rows);
}

// A contiguous tensor, as [rows, width].
inline runtime::View write_rows(const Tensor& tensor, int64_t width) {
  runtime::View view = runtime::write(tensor, runtime::Layout::Rows);
  view.sizes = {view.numel() / width, width};
  view.strides = {width, 1};
  return view;
}

// Contiguous, on the device of `like`, and resident if that is.
template <bool kMeta>
Tensor result_beside(const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype) {
  return kMeta ? at::empty_symint(sizes, like.options().dtype(dtype))
               : interop::empty_beside(like, C10_AS_INTARRAYREF_SLOW(sizes), dtype);
}

template <bool kMeta>
Tensor result_like(const Tensor& like) {
  return result_beside<kMeta>(like, like.sym_sizes(), like.scalar_type());
}

}  // namespace gpuops::ops
