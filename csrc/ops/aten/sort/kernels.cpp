#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "device/registration.h"
#include "ops/aten/sort/op.h"
#include "ops/dtypes.h"
#include "ops/sliced_dispatch.h"

namespace gpuops::ops::sort {
namespace {

// What a step of the sort costs for each record, as bytes of traffic.
constexpr int64_t kBytesPerRecord = 256;

uint32_t usual_threads(const DeviceInfo& device) {
  return workgroup_size(device, 256, device.tuning.widest_group);
}

// What is left of `length` records once each `span` of them has been cut to its first `kept`.
shader::Runs runs_of(int64_t length, int64_t span, int64_t kept) {
  const int64_t run_length = std::min(span, kept);
  return {.run_length = u32(run_length),
          .row_length = u32(length / span * run_length + std::min(length % span, run_length))};
}

}  // namespace

void record_sort(runtime::Launch& launch, const Sorting& sorting) {
  const DeviceInfo& device = launch.device();
  const int64_t rows = sorting.lines.count();
  const int64_t length = sorting.lines.length;
  const bool wide = sorting.type == at::kLong && !sorting.low_words_only;
  const int64_t record_bytes = wide ? 16 : 8;
  const int64_t tile =
      std::min<int64_t>(2048, std::bit_floor(u32(device.max_shared_bytes / (record_bytes + 4))));
  const int64_t ways = 4;
  const int64_t threads = workgroup_size(device, 512, device.tuning.widest_group);
  const auto kernel = shader::sort_rows({.THREADS = threads,
                                         .TYPE = shader_type(sorting.type),
                                         .TILE = tile,
                                         .WAYS = ways,
                                         .WIDE_KEYS = wide});

  const int64_t padded = std::bit_ceil(u32(std::min(length, tile)));
  shader::SortParameters step{.source = sorting.source,
                              .values = sorting.values,
                              .indices = sorting.indices,
                              .to = runs_of(length, padded, sorting.kept),
                              .rows = u32(rows),
                              .line_length = u32(length),
                              .inner = u32(sorting.lines.inner),
                              .groups_per_row = u32(ceil_div(length, tile)),
                              .padded_bits = u32(std::countr_zero(u32(padded))),
                              .descending = sorting.descending};
  // Steps take turns with two buffers. No step writes more than the one before it.
  Address spare = 0;
  const auto run_step = [&](int64_t groups, int64_t group_records) {
    if (step.to.row_length > step.to.run_length) {
      step.to.records =
          spare != 0 ? spare : launch.scratch(rows * step.to.row_length * record_bytes);
    }
    dispatch_sliced(launch, kernel, step, groups, group_records * kBytesPerRecord);
    spare = step.from.records;
    step.from = step.to;
  };
  run_step(ceil_div(rows, tile / padded) * step.groups_per_row, tile);
  while (step.from.records != 0) {
    step.to = runs_of(step.from.row_length, ways * step.from.run_length, sorting.kept);
    step.groups_per_row = u32(ceil_div<int64_t>(step.from.row_length, threads));
    run_step(rows * step.groups_per_row, threads);
  }
}

std::tuple<Tensor, Tensor> first_in_order(const Tensor& self, int64_t dim, int64_t kept,
                                          bool descending) {
  const Lines lines = lines_along(self.sizes(), dim);
  device::decline_if(std::max(lines.count(), lines.length) > INT32_MAX);
  c10::DimVector sizes(self.sizes());
  if (!sizes.empty()) sizes[dim] = kept;
  Tensor values = at::empty(sizes, self.options());
  Tensor indices = at::empty(sizes, self.options().dtype(at::kLong));
  if (values.numel() == 0) return {values, indices};

  const Tensor source = self.contiguous();
  runtime::Launch launch(self.device());
  record_sort(launch, {.source = launch.dense(runtime::read(source)),
                       .values = launch.dense(runtime::write(values)),
                       .indices = launch.dense(runtime::write(indices)),
                       .type = self.scalar_type(),
                       .lines = lines,
                       .kept = sizes.empty() ? 1 : kept,
                       .descending = descending});
  launch.finish();
  return {std::move(values), std::move(indices)};
}

void launch_search(const Tensor& sequences, const Tensor& values, const Tensor& result,
                   uint32_t question, bool invert) {
  const int64_t count = values.numel();
  if (count == 0) return;
  device::decline_if(std::max(count, sequences.size(-1)) > INT32_MAX);
  runtime::Launch launch(values.device());
  const int64_t threads = usual_threads(launch.device());
  dispatch_sliced(launch,
                  shader::sort_search({.THREADS = threads,
                                       .TYPE = shader_type(values.scalar_type()),
                                       .RESULT_BYTES = result.element_size()}),
                  {.values = launch.dense(runtime::read(values)),
                   .sequences = launch.dense(runtime::read(sequences)),
                   .result = launch.dense(runtime::write(result)),
                   .count = u32(count),
                   .values_per_sequence = u32(sequences.dim() == 1 ? count : values.size(-1)),
                   .line_length = u32(sequences.size(-1)),
                   .question = question,
                   .invert = invert},
                  ceil_div(count, threads), threads * kBytesPerRecord);
  launch.finish();
}

Tensor count_into_bins(const Tensor& values, const Bins& bins) {
  device::decline_if(std::max(values.numel(), bins.count) > INT32_MAX);
  Tensor counts = at::zeros({bins.count}, values.options().dtype(at::kInt));
  if (values.numel() == 0) return counts;
  runtime::Launch launch(values.device());
  const int64_t threads = usual_threads(launch.device());
  const int64_t group_values = threads * shader::HISTOGRAM_ITEMS;
  dispatch_sliced(
      launch, shader::histogram({.THREADS = threads, .TYPE = shader_type(values.scalar_type())}),
      {.values = launch.dense(runtime::read(values)),
       .counts = launch.dense(runtime::update(counts)),
       .range = launch.dense(runtime::read(bins.range)),
       .fault = launch.fault_slot("torch.histc: the range of the values is not finite"),
       .count = u32(values.numel()),
       .bins = u32(bins.count),
       .low = bins.low,
       .high = bins.high,
       .values_are_bins = bins.are_the_values},
      ceil_div(values.numel(), group_values), group_values * 32);
  launch.finish();
  return counts;
}

Tensor race_speeds(const Tensor& weights, device::Philox philox) {
  Tensor speeds = at::empty(weights.sizes(), weights.options().dtype(at::kFloat));
  runtime::Launch launch(weights.device());
  const int64_t threads = usual_threads(launch.device());
  dispatch_sliced(launch,
                  shader::multinomial_race({.THREADS = threads, .TYPE = float_type(weights)}),
                  {.weights = launch.dense(runtime::read(weights)),
                   .speeds = launch.dense(runtime::write(speeds)),
                   .fault = launch.fault_slot("multinomial: probability tensor contains either "
                                              "`inf`, `nan` or element < 0"),
                   .seed = philox.seed,
                   .offset = philox.offset,
                   .count = static_cast<uint64_t>(weights.numel())},
                  ceil_div(weights.numel(), 4 * threads), threads * 64);
  launch.finish();
  return speeds;
}

void assert_nonzero(const Tensor& values, const char* message) {
  runtime::Launch launch(values.device());
  const int64_t threads = usual_threads(launch.device());
  launch.dispatch(
      shader::assert_nonzero({.THREADS = threads, .TYPE = shader_type(values.scalar_type())}),
      {.values = launch.strided(runtime::read(values, runtime::Layout::Strided)).address,
       .fault = launch.fault_slot(message),
       .count = u32(values.numel()),
       .stride = u32(values.dim() == 0 ? 0 : values.stride(0) * values.element_size())},
      ceil_div(values.numel(), threads));
  launch.finish();
}

}  // namespace gpuops::ops::sort
