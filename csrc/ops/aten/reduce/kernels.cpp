// Records a reduction's kernels.
#include "device/registration.h"
#include "ops/aten/reduce/op.h"
#include "ops/checks.h"
#include "ops/dtypes.h"
#include "ops/sliced_dispatch.h"

namespace gpuops::ops::reduce {
namespace {

struct Axis {
  int64_t size = 1;
  int64_t stride = 0;  // in bytes
};

using Axes = c10::SmallVector<Axis, 5>;

// The dimensions that are reduced, or those that are not, as few axes. `ordered` keeps their order.
Axes axes_of(const Tensor& values, Dims chosen, bool ordered) {
  Axes axes;
  for (int64_t d = 0; d < values.dim(); ++d) {
    if (!chosen[d] || values.size(d) == 1) continue;
    axes.push_back({values.size(d), values.stride(d) * values.element_size()});
  }
  if (!ordered) std::ranges::sort(axes, std::greater(), &Axis::stride);
  Axes merged;
  for (const Axis& axis : axes) {
    if (!merged.empty() && merged.back().stride == axis.size * axis.stride) {
      merged.back() = {merged.back().size * axis.size, axis.stride};
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

// The kernel's [outer, inner, length].
struct Layout {
  Tensor values;
  Axis outer;
  Axis inner;
  Axis length;
};

Layout layout_of(const Tensor& values, Dims reduced, bool ordered, int64_t results) {
  if (values.numel() == 0) return {values, {}, {results, 0}, {0, values.element_size()}};
  const Axes kept = axes_of(values, ~reduced, true);
  const Axes gone = axes_of(values, reduced, ordered);
  if (kept.size() <= 2 && gone.size() <= 1) {
    return {values, kept.size() == 2 ? kept.front() : Axis{}, kept.empty() ? Axis{} : kept.back(),
            gone.empty() ? Axis{1, values.element_size()} : gone.front()};
  }
  // A copy in which the last dimension stays the last.
  const bool last_is_reduced = reduced[values.dim() - 1];
  c10::DimVector order(values.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [&](int64_t d) { return reduced[d] != last_is_reduced; });
  const int64_t length = values.numel() / results;
  const int64_t item = values.element_size();
  const Tensor copy = values.permute(order).contiguous();
  return last_is_reduced ? Layout{copy, {}, {results, length * item}, {length, item}}
                         : Layout{copy, {}, {results, item}, {length, results * item}};
}

}  // namespace

void launch_reduction(const Reduction& reduction, const Tensor& values, Dims reduced,
                      const Tensor& result, const Tensor& second) {
  const int64_t results = result.numel();
  if (results == 0) return;
  device::decline_if(results > kMaxDimension);
  const bool indexes = second.defined() && second.dtype() == at::kLong;
  const auto [input, outer, inner, length] = layout_of(values, reduced, indexes, results);
  const int64_t item = input.element_size();
  const int64_t items = item == 8 ? 2 : 4;

  runtime::Launch launch(result.device());
  const Address out = launch.dense(runtime::write(result));
  const Address address =
      length.size == 0 ? out
                       : launch.strided(runtime::read(input, runtime::Layout::Strided)).address;
  const bool along = length.stride == item;
  const bool runs = !along && inner.stride == item && inner.size % items == 0 &&
                    (address | outer.stride | length.stride) % (items * item) == 0;
  const int64_t run = runs ? items : 1;
  const Plan first = plan(
      launch.device(), {along, results / run, along ? ceil_div(length.size, items) : length.size});
  const int64_t span = round_up(ceil_div(std::max<int64_t>(length.size, 1), first.splits), items);
  const int64_t splits = std::max<int64_t>(ceil_div(length.size, span), 1);

  const auto kernel = shader::reduce({.THREADS = first.threads,
                                      .TYPE = shader_type(result.scalar_type()),
                                      .OP = reduction.op,
                                      .INPUT = shader_type(input.scalar_type()),
                                      .ALONG = along,
                                      .SECOND = second.defined(),
                                      .ITEMS = items});
  shader::Parameters parameters{
      .values = address,
      .result = out,
      .second = launch.dense(runtime::write(second)),
      .states = splits > 1 ? launch.scratch(splits * results * shader::STATE_BYTES) : out,
      .outer_stride = static_cast<uint64_t>(outer.stride),
      .inner_stride = static_cast<uint64_t>(inner.stride),
      .step = static_cast<uint64_t>(length.stride),
      .depth = static_cast<uint64_t>(length.size),
      .inner = u32(inner.size),
      .results = u32(results),
      .run = u32(run),
      .lanes = first.lanes,
      .split_groups = u32(first.groups),
      .splits = u32(splits),
      .span = u32(span),
      .divisor = static_cast<float>(reduction.divisor),
      .exponent = static_cast<float>(reduction.exponent)};
  const int64_t groups = first.groups * splits;
  dispatch_sliced(launch, kernel, parameters, groups, ceil_div(input.numel() * item, groups));
  if (splits > 1) {
    parameters.merging = parameters.run = 1;
    parameters.lanes = std::bit_ceil(u32(std::min<int64_t>(ceil_div(splits, 4), first.threads)));
    parameters.split_groups = u32(ceil_div(results, first.threads / parameters.lanes));
    dispatch_sliced(launch, kernel, parameters, parameters.split_groups,
                    ceil_div(splits * results * shader::STATE_BYTES, parameters.split_groups));
  }
  launch.finish();
}

}  // namespace gpuops::ops::reduce
