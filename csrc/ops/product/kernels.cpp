// Brings matrix products into their quickest form, and chooses their kernels.
#include "ops/product/kernels.h"

#include <ATen/ops/empty.h>

#include "ops/product/few_rows.h"
#include "ops/product/recorder.h"
#include "ops/tuner.h"
#include "runtime/devices.h"

namespace gpuops::ops::product {
namespace {

using runtime::Layout;

// The most sums that a trial makes, which bounds its memory.
constexpr int64_t kMostTrialSums = int64_t{1} << 24;

// Whether one step over the batch is the same as a step over all the rows.
bool rows_run_on(const Matrices& matrices) {
  return matrices.sizes[kRow] == 1 ||
         matrices.strides[kBatch] == matrices.sizes[kRow] * matrices.strides[kRow];
}

void merge_batch_into_rows(Matrices& matrices) {
  if (matrices.sizes[kRow] == 1) matrices.strides[kRow] = matrices.strides[kBatch];
  matrices.sizes[kRow] *= std::exchange(matrices.sizes[kBatch], 1);
}

// Restates the product in the form that the kernels are quickest at.
void simplify(Product& product) {
  if (product.addend) {
    for (const size_t d : {kBatch, kRow, kColumn}) {
      if (product.addend->sizes[d] == 1) product.addend->strides[d] = 0;
    }
    product.addend->sizes = product.result.sizes;
  }
  if (product.grouping != shader::UNGROUPED || product.packed || product.of_pixels ||
      product.adapter)
    return;

  const bool shares_b = product.b.sizes[kBatch] > 1 && product.b.strides[kBatch] == 0;
  if (shares_b && rows_run_on(product.a) && rows_run_on(product.result) &&
      (!product.addend || rows_run_on(*product.addend))) {
    merge_batch_into_rows(product.a);
    merge_batch_into_rows(product.result);
    if (product.addend) merge_batch_into_rows(*product.addend);
    product.b.sizes[kBatch] = 1;
  }

  const Matrices& result = product.result;
  if (result.sizes[kRow] <= kFewRows && is_along_k(product.a, kColumn)) return;
  const bool few_columns =
      result.sizes[kColumn] <= (product.batched ? 1 : kFewRows) && is_along_k(product.b, kRow);
  if (few_columns || (result.strides[kRow] == 1 && result.strides[kColumn] > 1))
    product.transpose();
}

Shape shape_of(const Product& product) {
  return {.type = product.type,
          .m = product.result.sizes[kRow],
          .n = product.result.sizes[kColumn],
          .k = product.a.sizes[kColumn],
          .a_along_k = product.windowed ? !product.windowed->as_columns
                                        : product.packed || is_along_k(product.a, kColumn),
          .b_along_k = product.packed ? product.packed->transposed : is_along_k(product.b, kRow),
          .batched = product.batched,
          .batches =
              (product.grouping == shader::GROUPED_ROWS ? product.b : product.result).sizes[kBatch],
          .grouping = product.grouping,
          .packing =
              product.packed && product.a.numel() > 0 ? product.packed->weight.packing : Packing(),
          .may_quantize_a = product.packed && product.packed->may_quantize_a && !product.adapter,
          .of_pixels = product.of_pixels,
          .windowed = product.windowed.has_value()};
}

// Records a product that many times, into a result of its own.
Tensor try_out(c10::Device device, Product product, Shape shape, const Plan& plan, int repeats) {
  if (shape.grouping == shader::UNGROUPED) {
    shape.batches = std::clamp<int64_t>(kMostTrialSums / (shape.m * shape.n), 1, shape.batches);
    shape.m = std::min(shape.m, round_up(ceil_div(kMostTrialSums, shape.n), 256));
  }
  const int64_t batches = shape.grouping == shader::GROUPED_ROWS ? 1 : shape.batches;
  const auto dtype = product.result.item_size == 4 ? at::kInt : at::kShort;
  Tensor result = at::empty({batches, shape.m, shape.n}, at::device(device).dtype(dtype));
  product.result = matrices(result, runtime::Access::Write);
  product.prepared = nullptr;
  runtime::Launch launch(device);
  Recorder recorder(launch, product, shape, plan, true);
  tuner::repeat(launch, repeats, [&] { Recorder::record(launch, {&recorder, 1}); });
  launch.finish();
  return result;
}

Plan tuned_plan(c10::Device device, const DeviceInfo& info, const Product& product,
                const Shape& shape) {
  Plan chosen = plan(info, shape);
  const auto side = [](int64_t size) { return static_cast<double>(std::max<int64_t>(size, 64)); };
  const auto layers = shape.grouping == shader::UNGROUPED ? shape.batches : 1;
  const double flops = 2 * side(shape.m) * side(shape.n) * static_cast<double>(shape.k * layers);
  if (uses_rows(chosen.kernel) || !tuner::is_worth_choosing(flops)) return chosen;
  const auto size = [&](int64_t size, bool is_length) {
    return is_length || shape.batched ? tuner::bucket(size) : size;
  };
  const std::array kind{size(shape.m, shape.a_along_k),
                        size(shape.n, false),
                        size(shape.k, !shape.a_along_k),
                        tuner::bucket(shape.batches),
                        int64_t{product.adapter.has_value()},
                        int64_t{product.addend && product.addend->strides[kRow] != 0}};
  chosen.kernel = tuner::choose(
      device, rivals_of(chosen.kernel, info, shape), kind, [&](const Kernel& rival, int repeats) {
        return std::vector{
            try_out(device, product, shape, {rival, chosen.splits, chosen.split_k}, repeats)};
      });
  return chosen;
}

}  // namespace

Matrices matrices(const Tensor& tensor, runtime::Access access) {
  Matrices view = access == runtime::Access::Read ? runtime::read(tensor, Layout::Strided)
                                                  : runtime::write(tensor, Layout::Strided);
  view.sizes.insert(view.sizes.begin(), 3 - view.sizes.size(), 1);
  view.strides.insert(view.strides.begin(), 3 - view.strides.size(), 0);
  return view;
}

Matrices transposed(Matrices matrices) {
  std::swap(matrices.sizes[kRow], matrices.sizes[kColumn]);
  std::swap(matrices.strides[kRow], matrices.strides[kColumn]);
  return matrices;
}

void Product::transpose() {
  result = transposed(result);
  a = transposed(std::exchange(b, transposed(a)));
  if (addend) addend = transposed(*addend);
  prepared = nullptr;
}

void launch_products(c10::Device device, std::span<Product> products) {
  const DeviceInfo& info = runtime::device_info(device);
  c10::SmallVector<std::tuple<const Product*, Shape, int64_t>, 6> work;
  c10::SmallVector<std::pair<const Product*, Shape>, 4> few_rows;
  int64_t all_tiles = 0;
  for (Product& product : products) {
    if (product.result.numel() == 0) continue;
    simplify(product);
    const Shape shape = shape_of(product);
    if (is_linear_of_few_rows(product, shape) && !prefers_matrices(info, shape)) {
      few_rows.emplace_back(&product, shape);
      continue;
    }
    const int64_t tiles = products.size() > 1 ? count_tiles(plan_kernel(info, shape), shape) : 0;
    work.emplace_back(&product, shape, tiles);
    all_tiles += tiles;
  }
  if (work.empty() && few_rows.empty()) return;
  c10::SmallVector<Plan, 6> plans;
  for (auto& [product, shape, tiles] : work) {
    shape.tiles_beside = all_tiles - tiles;
    plans.push_back(tuned_plan(device, info, *product, shape));
  }
  runtime::Launch launch(device, runtime::Overlap::WhenDisjoint);
  for (const auto& [product, shape] : few_rows) record_few_rows(launch, *product, shape);
  c10::SmallVector<Recorder, 2> recorders;
  for (const auto& [product, shape, tiles] : work)
    recorders.emplace_back(launch, *product, shape, plans[recorders.size()],
                           device.is_privateuseone());
  Recorder::record(launch, {recorders.data(), recorders.size()});
  launch.finish();
}

void launch_product(c10::Device device, Product product) {
  launch_products(device, {&product, 1});
}

}  // namespace gpuops::ops::product
