#include "runtime/view.h"

#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "runtime/storage.h"

namespace gpuops::runtime {
namespace {

View view_of(const at::TensorBase& tensor, Access access, Layout layout) {
  if (!tensor.defined()) return {};
  // Ops check their arguments, but a tensor saved for backward can lose its memory later.
  TORCH_CHECK(lies_within_storage(tensor), "gpuops: a tensor of shape ", tensor.sizes(),
              " reaches past its storage of ", tensor.storage().nbytes(),
              " bytes; was the storage freed or resized after the forward pass?");
  // Asking for the mutable pointer gives a copy-on-write tensor memory of its own.
  const void* data = access == Access::Read ? tensor.const_data_ptr() : tensor.mutable_data_ptr();
  return {.data = static_cast<std::byte*>(const_cast<void*>(data)),
          .item_size = tensor.element_size(),
          .sizes = c10::DimVector(tensor.sizes()),
          .strides = c10::DimVector(tensor.strides()),
          .access = access,
          .layout = layout};
}

void append_boxes(const View& view, int64_t dim, int64_t leading, Chunk chunk, Boxes& out) {
  const int64_t inner =
      c10::multiply_integers(view.sizes.begin() + dim + 1, view.sizes.begin() + leading);
  while (chunk.count > 0) {
    const int64_t index = chunk.first / inner;
    const int64_t skipped = chunk.first % inner;
    int64_t taken = std::min(chunk.count, inner - skipped);
    if (taken == inner) {
      taken = chunk.count / inner * inner;
      out.push_back(view.narrow(dim, index, taken / inner));
    } else {
      append_boxes(view.narrow(dim, index, 1), dim + 1, leading, {skipped, taken}, out);
    }
    chunk = {.first = chunk.first + taken, .count = chunk.count - taken};
  }
}

// The width of the band that a view occupies in each `period` bytes.
int64_t band_width(const View& view, int64_t period) {
  int64_t width = view.item_size;
  for (int64_t d = 0; d < view.dim(); ++d) {
    width += (view.sizes[d] - 1) * (view.strides[d] * view.item_size % period);
  }
  return width;
}

}  // namespace

int64_t View::numel() const {
  return c10::multiply_integers(sizes);
}

int64_t View::extent() const {
  if (numel() == 0) return 0;
  int64_t last = 0;
  for (int64_t d = 0; d < dim(); ++d) last += (sizes[d] - 1) * strides[d];
  return (last + 1) * item_size;
}

bool View::is_contiguous() const {
  int64_t expected = 1;
  for (int64_t d = dim() - 1; d >= 0; --d) {
    if (sizes[d] != 1 && strides[d] != expected) return false;
    expected *= sizes[d];
  }
  return true;
}

bool View::fits_layout() const {
  if (reinterpret_cast<uintptr_t>(data) % item_size != 0) return false;
  if (layout == Layout::Strided || is_contiguous()) return true;
  return layout == Layout::Rows && (sizes.back() == 1 || strides.back() == 1) &&
         coalesced(1).dim() <= 3;
}

View View::narrow(int64_t dim, int64_t start, int64_t length) const {
  View part = *this;
  part.data += start * strides[dim] * item_size;
  part.sizes[dim] = length;
  return part;
}

View View::packed_at(std::byte* where) const {
  View packed = *this;
  packed.data = where;
  packed.strides = c10::contiguous_strides(sizes);
  return packed;
}

View View::coalesced(int64_t kept) const {
  View merged = *this;
  merged.sizes.clear();
  merged.strides.clear();
  for (int64_t d = 0; d < dim(); ++d) {
    const bool free = d < dim() - kept;
    if (free && sizes[d] == 1) continue;
    if (free && merged.dim() > 0 && merged.strides.back() == strides[d] * sizes[d]) {
      merged.sizes.back() *= sizes[d];
      merged.strides.back() = strides[d];
    } else {
      merged.sizes.push_back(sizes[d]);
      merged.strides.push_back(strides[d]);
    }
  }
  return merged;
}

View read(const at::TensorBase& tensor, Layout layout) {
  return view_of(tensor, Access::Read, layout);
}

View write(const at::TensorBase& tensor, Layout layout) {
  return view_of(tensor, Access::Write, layout);
}

View update(const at::TensorBase& tensor, Layout layout) {
  return view_of(tensor, Access::Update, layout);
}

Boxes boxes(const View& view, int64_t leading, Chunk chunk) {
  if (leading == 0) return {view};
  Boxes out;
  append_boxes(view, 0, leading, chunk, out);
  return out;
}

bool overlaps_itself(const View& view) {
  if (view.numel() == 0) return false;
  c10::SmallVector<std::pair<int64_t, int64_t>, 5> by_stride;
  for (int64_t d = 0; d < view.dim(); ++d) {
    if (view.sizes[d] > 1) by_stride.emplace_back(view.strides[d], view.sizes[d]);
  }
  std::ranges::sort(by_stride);
  int64_t covered = 1;
  for (const auto& [stride, size] : by_stride) {
    if (stride < covered) return true;
    covered += (size - 1) * stride;
  }
  return false;
}

bool overlap(const View& a, const View& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const int64_t distance = reinterpret_cast<intptr_t>(b.data) - reinterpret_cast<intptr_t>(a.data);
  if (distance >= a.extent() || -distance >= b.extent()) return false;
  // Slices of one buffer, such as kv[:, :, 0] and kv[:, :, 1], keep to separate bands of a stride.
  return std::ranges::none_of(a.strides, [&](int64_t stride) {
    const int64_t period = stride * a.item_size;
    if (period == 0) return false;
    const int64_t phase = (distance % period + period) % period;
    return band_width(a, period) <= phase && phase + band_width(b, period) <= period;
  });
}

}  // namespace gpuops::runtime
