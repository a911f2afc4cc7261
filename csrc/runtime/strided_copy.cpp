// Launch::copy: the host side of shaders/common/strided_copy.comp.
#include <algorithm>

#include "runtime/launch.h"
#include "shaders/common/strided_copy.comp"

namespace gpuops::runtime {
namespace {

namespace shader = shaders::copy;

constexpr int64_t kMaxUnits = int64_t{1} << 31;

// Strides are in bytes.
struct Axis {
  int64_t size;
  int64_t to_stride;
  int64_t from_stride;
};

// Innermost first, in the order of the destination, so that neighbouring threads write
// neighbouring bytes. The first axis is the contiguous run, in bytes.
c10::SmallVector<Axis, 6> merged_axes(const Strided& to, const Strided& from,
                                      c10::IntArrayRef sizes, int64_t item_size) {
  c10::SmallVector<Axis, 6> axes;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 1) continue;
    axes.push_back({sizes[d], to.strides[d] * item_size, from.strides[d] * item_size});
  }
  std::ranges::sort(axes, {}, &Axis::to_stride);
  c10::SmallVector<Axis, 6> merged{{.size = item_size, .to_stride = 1, .from_stride = 1}};
  for (const Axis& axis : axes) {
    Axis& inner = merged.back();
    if (axis.to_stride == inner.size * inner.to_stride &&
        axis.from_stride == inner.size * inner.from_stride) {
      inner.size *= axis.size;
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

// Splits the outermost axis until the rest fits the kernel's four dimensions and 32-bit index.
void dispatch_copy(Launch& launch, Address to, Address from, c10::SmallVector<Axis, 6> axes,
                   uint32_t unit) {
  int64_t units = 1;
  for (const Axis& axis : axes) units *= axis.size;
  if (axes.size() > shader::MAX_DIMS || units > kMaxUnits) {
    const Axis outer = axes.pop_back_val();
    const int64_t step =
        axes.size() < shader::MAX_DIMS ? std::max<int64_t>(1, kMaxUnits / (units / outer.size)) : 1;
    for (int64_t i = 0; i < outer.size; i += step) {
      auto part = axes;
      if (step > 1) {
        part.push_back({std::min(step, outer.size - i), outer.to_stride, outer.from_stride});
      }
      dispatch_copy(launch, to + i * outer.to_stride, from + i * outer.from_stride, part, unit);
    }
    return;
  }
  shader::Parameters parameters{.to = to, .from = from, .units = static_cast<uint32_t>(units)};
  for (size_t d = 0; d < axes.size(); ++d) {
    parameters.sizes[d] = static_cast<uint32_t>(axes[d].size);
    parameters.to_strides[d] = axes[d].to_stride;
    parameters.from_strides[d] = axes[d].from_stride;
  }
  const uint32_t threads = std::min(256U, launch.device().max_threads);
  launch.dispatch(
      shader::strided_copy({.THREADS = threads, .UNIT_BYTES = unit, .DIMS = axes.size()}),
      parameters, ceil_div(units, threads));
}

}  // namespace

void Launch::copy(const Strided& to, const Strided& from, c10::IntArrayRef sizes,
                  int64_t item_size) {
  if (std::ranges::find(sizes, 0) != sizes.end()) return;
  auto axes = merged_axes(to, from, sizes, item_size);
  uint64_t offsets = to.address | from.address | axes.front().size;
  for (size_t d = 1; d < axes.size(); ++d) offsets |= axes[d].to_stride | axes[d].from_stride;
  const int64_t unit = widest_access(offsets);
  axes.front() = {.size = axes.front().size / unit, .to_stride = unit, .from_stride = unit};
  if (axes.front().size == 1 && axes.size() > 1) axes.erase(axes.begin());
  dispatch_copy(*this, to.address, from.address, axes, static_cast<uint32_t>(unit));
}

}  // namespace gpuops::runtime
