// What the fused layers share: tensors as rows along their last dimension.
#pragma once

#include <ATen/ops/empty.h>

#include "bridge/resident.h"
#include "ops/checks.h"

namespace gpuops::ops::layers {

inline bool has_whole_vectors(const bridge::Rows& rows) {
  return (rows.address | rows.row_stride | rows.run_stride) % 16 == 0;
}

inline bridge::View read_rows(const Tensor& tensor) {
  const bool scalar = tensor.defined() && tensor.dim() == 0;
  return bridge::read(scalar ? tensor.view({1}) : tensor, bridge::Layout::Rows);
}

// A contiguous tensor, as [rows, width].
inline bridge::View write_rows(const Tensor& tensor, int64_t width) {
  bridge::View view = bridge::write(tensor, bridge::Layout::Rows);
  view.sizes = {view.numel() / width, width};
  view.strides = {width, 1};
  return view;
}

// Contiguous, with the shape and dtype of `like`, and resident if that is.
template <bool kMeta>
Tensor result_like(const Tensor& like) {
  return kMeta ? at::empty_symint(like.sym_sizes(), like.options())
               : bridge::empty_beside(like, like.sizes(), like.scalar_type());
}

}  // namespace gpuops::ops::layers
