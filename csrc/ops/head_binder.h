// Binds tensors as the `Heads` of shaders/common/heads.h.
#pragma once

#include "ops/common.h"
#include "shaders/common/heads.h"

namespace gpuops::ops {

class HeadBinder {
 public:
  using Strided = runtime::Strided;
  using View = runtime::View;

  // With `rows_first`, a view's positions come before its heads.
  HeadBinder(runtime::Launch& launch, bool rows_first) : launch_(launch), rows_first_(rows_first) {}

  // Of four dimensions, with any strides.
  Heads as_it_lies(const View& view) const { return heads_of(view, launch_.strided(view)); }

  // The same, for a kernel that reads a small part of it.
  Heads sparsely(const View& view) const {
    const auto own = launch_.is_addressable(view) ? launch_.in_place(view) : std::nullopt;
    return own ? heads_of(view, *own) : as_it_lies(view);
  }

  // Any other layout than whole vectors goes through a padded copy.
  Heads in_vectors(const View& view) {
    const Strided own = launch_.strided(view);
    const Heads heads = heads_of(view, own);
    if (has_whole_vectors(heads, view) && heads.row <= UINT32_MAX) return heads;
    const int64_t row = round_up(view.sizes[3], 16 / view.item_size);
    const c10::DimVector strides{view.sizes[1] * view.sizes[2] * row, view.sizes[2] * row, row, 1};
    const int64_t bytes = view.sizes[0] * strides[0] * view.item_size;
    const bool needs_zeros = view.reads() && row != view.sizes[3];
    const Strided copy{needs_zeros ? launch_.scratch(bytes, 0) : launch_.scratch(bytes), strides};
    if (view.reads()) launch_.copy(copy, own, view.sizes, view.item_size);
    if (view.writes()) written_.emplace_back(view, own, copy);
    return heads_of(view, copy);
  }

  Heads read(const Tensor& tensor) {
    return in_vectors(runtime::read(tensor, runtime::Layout::Strided));
  }
  Heads write(const Tensor& tensor) {
    return in_vectors(runtime::write(tensor, runtime::Layout::Strided));
  }

  // Comes after the kernels.
  void copy_back() {
    for (const auto& [view, own, copy] : std::exchange(written_, {}))
      launch_.copy(own, copy, view.sizes, view.item_size);
  }

  static bool has_whole_vectors(const Heads& heads, const View& view) {
    const auto row_bytes = static_cast<uint64_t>(view.sizes[3] * view.item_size);
    return (heads.address | heads.sequence | heads.head | heads.row | row_bytes) % 16 == 0 &&
           std::cmp_equal(heads.item, view.item_size);
  }

 private:
  Heads heads_of(const View& view, const Strided& bound) const {
    const auto stride = [&](size_t d) -> uint64_t {
      return view.sizes[d] == 1 ? 0 : bound.strides[d] * view.item_size;
    };
    return {bound.address, stride(0), stride(rows_first_ ? 2 : 1), stride(rows_first_ ? 1 : 2),
            stride(3)};
  }

  runtime::Launch& launch_;
  bool rows_first_;
  std::vector<std::tuple<View, Strided, Strided>> written_;
};

}  // namespace gpuops::ops
