// Records gathers and scatters. Where several places may write one element, each gets a key that
// numbers its element, and the keys are sorted or bid for, so that the same inputs give the same
// bits.
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include <numeric>

#include "ops/aten/index/op.h"
#include "ops/aten/sort/op.h"
#include "ops/dtypes.h"
#include "ops/sliced_dispatch.h"

namespace gpuops::ops::index {
namespace {

constexpr int64_t kKeyBytes = 8;
// A table of owners costs less than a sort while it has no more slots than this allows.
constexpr int64_t kSlotsPerEntry = 16;
constexpr int64_t kFreeSlots = int64_t{1} << 20;

// In elements. A tensor with no dimensions stands for any shape.
int64_t stride_of(const Tensor& tensor, size_t axis) {
  return tensor.dim() == 0 ? 0 : tensor.strides()[axis];
}

void check_limit(int64_t limit) {
  TORCH_CHECK_INDEX(limit > 0, "index is out of bounds for dimension with size 0");
}

// An Indexing whose index has an address. Its strides are still in elements.
struct Bound : Indexing {
  Bound(runtime::Launch& launch, const Indexing& indexing)
      : Indexing(indexing),
        indices(address_of(launch, index)),
        index_bytes(index.element_size()),
        fault_slot(launch.fault_slot(fault)) {
    if (negatives != shader::SKIPPED) check_limit(limit);
  }

  shader::Indexer indexer(const shader::Operand& operand, int64_t step_size) const {
    return {.indices = operand, .fault = fault_slot, .limit = limit, .step = step_size};
  }

  Address indices;
  int64_t index_bytes;
  Address fault_slot;
};

// `plain` is undefined for a fill.
void record_move(runtime::Launch& launch, const Bound& bound, const Tensor& plain, uint32_t move,
                 uint64_t fill = 0) {
  const int64_t item = bound.indexed.element_size();
  Walk<3> walk({address_of(launch, plain, move == shader::GATHER),
                address_of(launch, bound.indexed, move != shader::GATHER), bound.indices});
  for (size_t d = 0; d < bound.axes.size(); ++d) {
    const IndexAxis& axis = bound.axes[d];
    walk.add_axis(axis.size, {plain.defined() ? stride_of(plain, d) * item : 0,
                              axis.indexed_stride * item, axis.index_stride * bound.index_bytes});
  }
  walk.simplify();
  const int64_t step = bound.step * item;
  const int64_t unit =
      walk.widen(item, {plain.defined() ? Role::Data : Role::Position, Role::Data, Role::Index},
                 widest_access(step));
  const auto kernel = shader::index_move(
      {.INDEX_BYTES = bound.index_bytes, .NEGATIVES = bound.negatives, .MOVE = move});
  dispatch_walk(launch, kernel, walk, [&](const shader::Box& box, const auto& operands) {
    return shader::MoveParameters{.box = box,
                                  .plain = operands[0],
                                  .indexed = operands[1],
                                  .indexer = bound.indexer(operands[2], step),
                                  .fill = fill,
                                  .unit_bytes = u32(unit)};
  });
}

// Whether places that differ only along the axis may name one element.
bool may_collide(const IndexAxis& axis) {
  return axis.size > 1 && axis.indexed_stride == 0;
}

// Whether the axis moves the indexed tensor and not the index, so that it needs no keys.
bool is_carried(const IndexAxis& axis) {
  return axis.index_stride == 0 && axis.indexed_stride != 0;
}

// A key for each place of some of the axes, in row-major order.
struct Keys {
  Address address;
  c10::DimVector strides;  // of the keys, along all the axes
  int64_t entries;
  int64_t step;   // the elements of the indexed tensor that a key counts
  int64_t slots;  // all keys lie below it
};

Keys record_keys(runtime::Launch& launch, const Bound& bound, c10::ArrayRef<bool> keyed,
                 int64_t ignored_index = -1) {
  Keys keys{.strides = c10::DimVector(keyed.size(), 0), .entries = 1, .step = bound.step};
  for (size_t d = keyed.size(); d-- > 0;) {
    if (!keyed[d] || bound.axes[d].size == 1) continue;
    keys.strides[d] = keys.entries;
    keys.entries *= bound.axes[d].size;
    keys.step = std::gcd(keys.step, bound.axes[d].indexed_stride);
  }
  device::decline_if(keys.entries > INT32_MAX);
  keys.step = std::max<int64_t>(keys.step, 1);
  keys.address = launch.scratch(keys.entries * kKeyBytes);
  keys.slots = (bound.limit - 1) * (bound.step / keys.step) + 1;

  Walk<3> walk({keys.address, 0, bound.indices});
  for (size_t d = 0; d < keyed.size(); ++d) {
    if (!keyed[d]) continue;
    const IndexAxis& axis = bound.axes[d];
    walk.add_axis(axis.size, {keys.strides[d] * kKeyBytes, axis.indexed_stride / keys.step,
                              axis.index_stride * bound.index_bytes});
    keys.slots += (axis.size - 1) * (axis.indexed_stride / keys.step);
  }
  walk.simplify();
  const auto kernel =
      shader::index_keys({.INDEX_BYTES = bound.index_bytes, .NEGATIVES = bound.negatives});
  dispatch_walk(launch, kernel, walk, [&](const shader::Box& box, const auto& operands) {
    return shader::KeyParameters{.box = box,
                                 .keys = operands[0],
                                 .base = operands[1],
                                 .indexer = bound.indexer(operands[2], bound.step / keys.step),
                                 .ignored = ignored_index};
  });
  return keys;
}

struct SortedKeys {
  Address keys;
  Address order;
};

SortedKeys record_key_sort(runtime::Launch& launch, const Keys& keys) {
  const SortedKeys sorted{.keys = launch.scratch(keys.entries * kKeyBytes),
                          .order = launch.scratch(keys.entries * kKeyBytes)};
  sort::record_sort(launch, {.source = keys.address,
                             .values = sorted.keys,
                             .indices = sorted.order,
                             .type = at::kLong,
                             .lines = {.length = keys.entries},
                             .kept = keys.entries,
                             .low_words_only = keys.slots <= UINT32_MAX});
  return sorted;
}

// Replaces the index with keys, of which all but the last for each element are skipped.
void keep_last_writes(runtime::Launch& launch, Bound& bound) {
  c10::SmallVector<bool, 6> keyed;
  for (const IndexAxis& axis : bound.axes) keyed.push_back(!is_carried(axis));
  const Keys keys = record_keys(launch, bound, keyed);

  const int64_t threads = threads_for(launch.device());
  shader::ClaimParameters parameters{.keys = keys.address, .entries = u32(keys.entries)};
  const auto run = [&](uint32_t step) {
    parameters.step = step;
    dispatch_sliced(launch, shader::index_claim({.THREADS = threads}), parameters,
                    ceil_div(keys.entries, threads), threads * 64);
  };
  if (keys.slots <= kFreeSlots + kSlotsPerEntry * keys.entries) {
    parameters.owners = launch.scratch(keys.slots * 4, 0);
    run(shader::CLAIM);
    run(shader::DROP_OUTBID);
  } else {
    const SortedKeys sorted = record_key_sort(launch, keys);
    parameters.sorted_keys = sorted.keys;
    parameters.order = sorted.order;
    run(shader::DROP_SORTED);
  }

  for (size_t d = 0; d < keyed.size(); ++d) {
    if (keyed[d]) bound.axes[d] = {bound.axes[d].size, 0, keys.strides[d]};
  }
  bound.indices = keys.address;
  bound.index_bytes = kKeyBytes;
  bound.step = keys.step;
  bound.limit = keys.slots;
  bound.negatives = shader::SKIPPED;
}

// The axis along which a reduction's threads lie side by side: all others get keys.
std::optional<size_t> column_axis(const Indexing& indexing) {
  std::optional<size_t> best;
  for (size_t d = 0; d < indexing.axes.size(); ++d) {
    const IndexAxis& axis = indexing.axes[d];
    if (axis.size == 1 || !is_carried(axis)) continue;
    if (!best || axis.indexed_stride < indexing.axes[*best].indexed_stride) best = d;
  }
  return best;
}

// The source with a row for each key, which takes a copy if those are not evenly spaced.
shader::Matrix bind_rows(runtime::Launch& launch, const Tensor& source, const Indexing& indexing,
                         const Keys& keys, std::optional<size_t> column) {
  const int64_t item = source.element_size();
  const c10::DimVector sizes = indexing.sizes();
  runtime::Strided own{.address = address_of(launch, source)};
  int64_t row_stride = 0;
  for (size_t d = 0; d < sizes.size(); ++d) {
    own.strides.push_back(stride_of(source, d));
    if (keys.strides[d] == 1) row_stride = own.strides[d];
  }
  bool even = true;
  for (size_t d = 0; d < sizes.size(); ++d) {
    even = even && (keys.strides[d] == 0 || own.strides[d] == keys.strides[d] * row_stride);
  }
  if (!even) {
    row_stride = column ? sizes[*column] : 1;
    runtime::Strided packed{launch.scratch(keys.entries * row_stride * item), keys.strides};
    for (int64_t& stride : packed.strides) stride *= row_stride;
    if (column) packed.strides[*column] = 1;
    launch.copy(packed, own, sizes, item);
    own = std::move(packed);
  }
  return {.address = own.address,
          .row_stride = static_cast<uint64_t>(row_stride * item),
          .column_stride = static_cast<uint64_t>(column ? own.strides[*column] * item : 0)};
}

uint64_t total_bits(const at::Scalar& value, bool real) {
  return real ? std::bit_cast<uint32_t>(value.toFloat()) : static_cast<uint64_t>(value.toLong());
}

}  // namespace

void gather_into(const Tensor& plain, const Indexing& indexing) {
  if (indexing.is_empty()) return;
  runtime::Launch launch(plain.device());
  record_move(launch, Bound(launch, indexing), plain, shader::GATHER);
  launch.finish();
}

Tensor gather(const Indexing& indexing) {
  Tensor result = at::empty(indexing.sizes(), indexing.indexed.options());
  gather_into(result, indexing);
  return result;
}

void scatter(const Indexing& indexing, const Tensor& source) {
  if (indexing.is_empty()) return;
  bool may_differ = false;
  for (size_t d = 0; d < indexing.axes.size(); ++d) {
    may_differ = may_differ || (may_collide(indexing.axes[d]) && stride_of(source, d) != 0);
  }
  runtime::Launch launch(source.device());
  Bound bound(launch, indexing);
  if (may_differ && !indexing.distinct) keep_last_writes(launch, bound);
  record_move(launch, bound, source, shader::SCATTER);
  launch.finish();
}

void fill(const Indexing& indexing, const at::Scalar& value) {
  const size_t item = indexing.indexed.itemsize();
  std::array<std::byte, 8> pattern{};
  device::decline_if(item > pattern.size());
  if (indexing.is_empty()) return;
  const Tensor converted = at::scalar_tensor(value, indexing.indexed.scalar_type());
  for (size_t at = 0; at < pattern.size(); at += item) {
    std::memcpy(&pattern[at], converted.const_data_ptr(), item);
  }
  runtime::Launch launch(indexing.indexed.device());
  record_move(launch, Bound(launch, indexing), {}, shader::FILL, std::bit_cast<uint64_t>(pattern));
  launch.finish();
}

void scatter_reduce(const Indexing& indexing, const Tensor& source, const Reduction& reduction) {
  if (indexing.is_empty()) return;
  const std::optional<size_t> column = column_axis(indexing);
  const int64_t columns = column ? indexing.axes[*column].size : 1;
  device::decline_if(columns > INT32_MAX);
  c10::SmallVector<bool, 6> keyed(indexing.axes.size(), true);
  if (column) keyed[*column] = false;
  const bool collides = !indexing.distinct && std::ranges::any_of(indexing.axes, may_collide);
  const bool real = source.is_floating_point();
  const uint64_t item = source.itemsize();

  runtime::Launch launch(source.device());
  const Keys keys = record_keys(launch, Bound(launch, indexing), keyed, reduction.ignored_index);
  const SortedKeys sorted = collides ? record_key_sort(launch, keys) : SortedKeys{keys.address, 0};
  const shader::Matrix rows = bind_rows(launch, source, indexing, keys, column);
  const shader::Matrix target{
      .address = address_of(launch, indexing.indexed, true),
      .row_stride = keys.step * item,
      .column_stride = column ? indexing.axes[*column].indexed_stride * item : 0};

  const int64_t total_bytes = real ? 4 : 8;
  const int64_t vector_items = 16 / total_bytes;
  const uint64_t offsets =
      target.address | target.row_stride | rows.address | rows.row_stride | columns * item;
  const bool vectors = target.column_stride == item && rows.column_stride == item &&
                       offsets % (vector_items * item) == 0;
  const int64_t units = vectors ? columns / vector_items : columns;
  const int64_t threads = threads_for(launch.device());
  const int64_t row_threads = std::bit_ceil(u32(std::min<int64_t>({units, threads, 32})));
  const int64_t fan = 1 << shader::FAN_BITS;
  const auto kernel = shader::index_reduce({.THREADS = threads,
                                            .TYPE = shader_type(source.scalar_type()),
                                            .COMBINE = reduction.combine,
                                            .WITH_TARGET = reduction.with_target,
                                            .AVERAGES = reduction.averages});
  shader::ReduceParameters parameters{
      .target = target,
      .source = rows,
      .sorted_keys = sorted.keys,
      .order = sorted.order,
      .nodes =
          collides ? launch.scratch(ceil_div(keys.entries, fan - 1) * columns * total_bytes) : 0,
      .scale = total_bits(reduction.scale, real),
      .entries = u32(keys.entries),
      .units = u32(units),
      .unit_items = u32(columns / units),
      .unit_bits = u32(std::countr_zero(u32(row_threads)))};
  const auto run = [&](uint32_t level) {
    parameters.builds_level = level;
    const int64_t count = keys.entries >> level * shader::FAN_BITS;
    dispatch_sliced(launch, kernel, parameters,
                    ceil_div(count, threads / row_threads) * ceil_div(units, row_threads),
                    threads * (level == 0 ? 4 : fan) * 32);
  };
  for (; collides && keys.entries >> parameters.levels * shader::FAN_BITS > 2 * fan;
       ++parameters.levels) {
    run(parameters.levels + 1);
  }
  run(0);
  launch.finish();
}

void accumulate_keys(const Tensor& keys, const Tensor& index, int64_t limit, int64_t step,
                     const char* fault, bool adds) {
  if (keys.numel() == 0) return;
  check_limit(limit);
  runtime::Launch launch(keys.device());
  Walk<2> walk({address_of(launch, keys, true), address_of(launch, index)});
  for (int64_t d = 0; d < keys.dim(); ++d) {
    walk.add_axis(keys.size(d),
                  {keys.stride(d) * kKeyBytes, index.stride(d) * index.element_size()});
  }
  walk.simplify();
  const auto kernel = shader::index_keys({.INDEX_BYTES = index.element_size(),
                                          .NEGATIVES = shader::FROM_THE_END,
                                          .ADDS_TO_KEYS = adds});
  const Address slot = launch.fault_slot(fault);
  dispatch_walk(launch, kernel, walk, [&](const shader::Box& box, const auto& operands) {
    return shader::KeyParameters{
        .box = box,
        .keys = operands[0],
        .indexer = {.indices = operands[1], .fault = slot, .limit = limit, .step = step},
        .ignored = -1};
  });
  launch.finish();
}

}  // namespace gpuops::ops::index
