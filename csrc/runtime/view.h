// A tensor's memory as a launch sees it. It holds no reference: one would defeat the
// sole-owner test that lets backward overwrite the logits.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/DimVector.h>

#include <cstddef>
#include <optional>

namespace gpuops::runtime {

enum class Access : uint8_t {
  Read,
  Write,  // kernels write every element and read only what they wrote
  Update,
};

// What a kernel can take. A launch repacks anything else.
enum class Layout : uint8_t {
  Dense,    // contiguous
  Rows,     // a contiguous last dimension under at most two levels of stride
  Strided,  // any strides
};

struct View {
  std::byte* data = nullptr;
  int64_t item_size = 1;
  c10::DimVector sizes{0};
  c10::DimVector strides{1};  // in elements
  Access access = Access::Read;
  Layout layout = Layout::Dense;

  bool reads() const { return access != Access::Write; }
  bool writes() const { return access != Access::Read; }
  int64_t dim() const { return static_cast<int64_t>(sizes.size()); }
  int64_t numel() const;
  int64_t bytes() const { return numel() * item_size; }
  // From the first byte to just past the last.
  int64_t extent() const;
  bool is_contiguous() const;
  bool fits_layout() const;

  View narrow(int64_t dim, int64_t start, int64_t length) const;
  // The same sizes, contiguous, at `where`.
  View packed_at(std::byte* where) const;
  // The same elements in the same order with the fewest dimensions, apart from the last `kept`.
  View coalesced(int64_t kept = 0) const;
};

// An undefined tensor gives an empty view, whose address is 0.
View read(const at::TensorBase& tensor, Layout layout = Layout::Dense);
View write(const at::TensorBase& tensor, Layout layout = Layout::Dense);
View update(const at::TensorBase& tensor, Layout layout = Layout::Dense);

// A range of rows, counted across all of a view's leading dimensions.
struct Chunk {
  int64_t first;
  int64_t count;
};

using Boxes = c10::SmallVector<View, 3>;

// The views which, end to end, are `chunk` of the rows in the first `leading` dimensions.
Boxes boxes(const View& view, int64_t leading, Chunk chunk);

// Conservative: exotic interleavings made by as_strided count as overlapping.
bool overlaps_itself(const View& view);
bool overlap(const View& a, const View& b);

}  // namespace gpuops::runtime
