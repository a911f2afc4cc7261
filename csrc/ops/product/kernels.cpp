// Records the matrix product's kernels.
#include "ops/product/kernels.h"

#include "ops/checks.h"
#include "ops/product/plan.h"

namespace gpuops::ops::product {
namespace {

using runtime::Chunk;
using runtime::Layout;

constexpr size_t kBatch = 0;
constexpr size_t kRow = 1;
constexpr size_t kColumn = 2;
constexpr const char* kOffsetFault =
    "_grouped_mm: offset {} is below the one before it, or beyond the size {}";
constexpr const char* kIndexFault = "gpuops: expert {} is outside the {} that the layer has";

// Whether the kernels take an operand as lines along k, which is its dimension `k`. They also take
// lines across k; anything else is copied into lines along it.
bool is_along_k(const Matrices& operand, size_t k) {
  const size_t side = kRow + kColumn - k;
  return operand.strides[k] == 1 || operand.strides[side] != 1 || operand.sizes[side] == 1;
}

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
  if (product.grouping != shader::UNGROUPED || product.packed) return;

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

// Matrices where the kernels find them. A dimension of size 1 has the stride 0.
struct Bound {
  Address address = 0;
  int64_t item_size = 0;
  std::array<int64_t, 3> strides{};

  Address at(int64_t batch, int64_t row, int64_t column) const {
    return address +
           (batch * strides[kBatch] + row * strides[kRow] + column * strides[kColumn]) * item_size;
  }
};

Bound bound_at(const runtime::Strided& place, const Matrices& matrices) {
  Bound bound{.address = place.address, .item_size = matrices.item_size};
  for (const size_t d : {kBatch, kRow, kColumn}) {
    bound.strides[d] = matrices.sizes[d] == 1 ? 0 : place.strides[d];
    TORCH_CHECK(std::max(matrices.sizes[d], d == kBatch ? 0 : bound.strides[d]) < kMaxDimension,
                "gpuops: a matrix product's sizes and strides must be below ", kMaxDimension,
                ", got sizes ", at::IntArrayRef(matrices.sizes), " and strides ",
                at::IntArrayRef(matrices.strides), "; split the matrix");
  }
  return bound;
}

Bound bind(runtime::Launch& launch, Matrices matrices, bool may_copy) {
  if (may_copy) {
    for (const size_t d : {kBatch, kRow}) {
      if (matrices.strides[d] == 0) matrices.sizes[d] = 1;
    }
    return bound_at(launch.strided(matrices), matrices);
  }
  const auto place = launch.in_place(matrices);
  TORCH_CHECK(place, "gpuops: ", launch.device().name, " cannot address a matrix of ",
              matrices.bytes(),
              " bytes in one piece; if it is not that large, set GPUOPS_DISABLE=host_import");
  return bound_at(*place, matrices);
}

// An operand as [batch, side, k]. The `a` of a packed weight must run along k.
Bound bind_operand(runtime::Launch& launch, Matrices operand, bool packed) {
  const bool has_lines = operand.strides[kColumn] == 1 || operand.sizes[kColumn] == 1 ||
                         (!packed && !is_along_k(operand, kColumn));
  if (!has_lines) operand.layout = Layout::Dense;
  return bind(launch, operand, packed || !has_lines);
}

Address bind_grouping(runtime::Launch& launch, const Product& product) {
  const char* fault = product.grouping == shader::INDEXED ? kIndexFault : kOffsetFault;
  const int64_t choices = product.b.sizes[kBatch];
  return launch.constants(
      shader::Grouping{launch.dense(product.offsets), launch.fault_slot(fault), u32(choices),
                       u32(product.packed ? product.packed->weight.rows() / choices : 0)});
}

Shape shape_of(const Product& product) {
  return {.type = product.type,
          .m = product.result.sizes[kRow],
          .n = product.result.sizes[kColumn],
          .k = product.a.sizes[kColumn],
          .a_along_k = product.packed || is_along_k(product.a, kColumn),
          .b_along_k = product.packed ? product.packed->transposed : is_along_k(product.b, kRow),
          .batched = product.batched,
          .batches =
              (product.grouping == shader::GROUPED_ROWS ? product.b : product.result).sizes[kBatch],
          .grouping = product.grouping,
          .packing =
              product.packed && product.a.numel() > 0 ? product.packed->weight.packing : Packing()};
}

class Recorder {
 public:
  Recorder(runtime::Launch& launch, const Product& product, bool on_device)
      : launch_(launch),
        shape_(shape_of(product)),
        // One plan for the whole product, so that its bits do not depend on how it is cut.
        plan_(plan(launch.device(), shape_)),
        result_(bind(launch, product.result, product.packed.has_value())) {
    // Lavapipe may load from an address that no thread uses, so each is a valid one.
    const Bound unused{.address = result_.address};
    const bool packed = product.packed.has_value();
    const bool empty = product.a.numel() == 0 || (!packed && product.b.numel() == 0);
    a_ = empty ? unused : bind_operand(launch, product.a, packed);
    b_ = empty || packed ? unused : bind_operand(launch, transposed(product.b), false);
    addend_ = product.addend ? bind(launch, *product.addend, packed) : unused;
    const bool grouped = product.grouping != shader::UNGROUPED;
    whole_ = {.grouping = grouped ? bind_grouping(launch, product) : 0,
              .a_batch = u32(a_.strides[kBatch]),
              .a_line = u32(a_.strides[shape_.a_along_k ? kRow : kColumn]),
              .b_batch = u32(b_.strides[kBatch]),
              .b_line = u32(b_.strides[shape_.b_along_k ? kRow : kColumn]),
              .result_batch = u32(result_.strides[kBatch]),
              .result_row = u32(result_.strides[kRow]),
              .result_column = u32(result_.strides[kColumn]),
              .addend_batch = u32(addend_.strides[kBatch]),
              .addend_row = u32(addend_.strides[kRow]),
              .addend_column = u32(addend_.strides[kColumn]),
              .k = u32(shape_.k),
              .split_k = u32(plan_.split_k),
              .options = (result_.item_size == 4 ? shader::FLOAT_RESULT : 0) |
                         (product.addend ? shader::ADDEND : 0) |
                         (addend_.item_size == 4 ? shader::FLOAT_ADDEND : 0),
              .alpha = empty ? 1 : product.alpha,
              .beta = product.beta};
    if (product.packed && shape_.is_packed()) {
      const Weight weight = product.packed->weight.bind(launch);
      b_.address = weight.codes;
      std::ranges::copy(weight.terms, whole_.b_terms);
      whole_.b_line = weight.columns;
    }
    // In a batched or grouped product of floats, the layout would change with the lengths.
    if (!empty && (packed || (!product.batched && !grouped && !shape_.has_few_rows())))
      specialize_for_layout(on_device);
  }

  // In pieces that each fit one submission. Even one row of tiles may not, as with a vocabulary.
  void record() {
    const Kernel& kernel = plan_.kernel;
    const bool grouped = shape_.grouping != shader::UNGROUPED;
    // Only the kernel knows where the groups' rows are.
    const int64_t row_multiple =
        shape_.grouping == shader::GROUPED_ROWS ? shape_.m : int64_t{kernel.TILE_M};
    const int64_t column_step = launch_.step_for(shape_.n, flops(1, row_multiple, shape_.n),  //
                                                 kernel.TILE_N);
    const int64_t batch_step =
        grouped ? shape_.batches
        : has_huge_batch_stride()
            ? 1
            : launch_.step_for(shape_.batches, flops(shape_.batches, row_multiple, column_step), 1);
    TORCH_CHECK(!grouped || !has_huge_batch_stride(),
                "_grouped_mm: the groups must lie fewer than 2^32 elements apart");

    for (int64_t batch = 0; batch < shape_.batches; batch += batch_step) {
      const Chunk batches{batch, std::min(batch_step, shape_.batches - batch)};
      for (int64_t column = 0; column < shape_.n; column += column_step) {
        const Chunk columns{column, std::min(column_step, shape_.n - column)};
        launch_.for_chunks(
            shape_.m, {}, [&](Chunk rows) { multiply(batches, rows, columns); },
            {.multiple = row_multiple,
             .flops = flops(grouped && shape_.grouping != shader::INDEXED ? 1 : batches.count,
                            shape_.m, columns.count)});
      }
    }
  }

 private:
  // The code for other layouts costs a third of the speed even where it does not run.
  void specialize_for_layout(bool on_device) {
    const shader::Parameters& p = whole_;
    const int64_t steps =
        (p.a_line | p.a_batch | (shape_.is_packed() ? 0 : p.b_line | p.b_batch)) * a_.item_size;
    Kernel& kernel = plan_.kernel;
    kernel.ALIGNED = (a_.address | b_.address | steps) % 16 == 0;
    if (shape_.has_few_rows()) kernel.WHOLE_TILES = kernel.ALIGNED && shape_.k % kernel.RUN == 0;
    if (!uses_matrices(kernel)) return;
    const int64_t items = p.result_batch | p.result_row | shape_.n;
    kernel.PLAIN =
        result_.address % 16 == 0 && items % 4 == 0 && p.result_column == 1 && p.addend_row == 0;
    // This gains a few percent. On the vulkan device, a new length must not compile a pipeline.
    kernel.WHOLE_TILES = !on_device && !shape_.is_packed() && kernel.ALIGNED &&
                         shape_.m % kernel.TILE_M == 0 && shape_.n % kernel.TILE_N == 0 &&
                         shape_.k % kernel.TILE_K == 0;
  }

  bool has_huge_batch_stride() const {
    return std::max({a_.strides[kBatch], b_.strides[kBatch], result_.strides[kBatch],
                     addend_.strides[kBatch]}) > int64_t{UINT32_MAX};
  }

  // Of whole tiles. A few rows cost as much as more would, since reading `b` takes the time.
  double flops(int64_t batches, int64_t rows, int64_t columns) const {
    const Kernel& kernel = plan_.kernel;
    return 2.0 * static_cast<double>(batches * round_up(columns, kernel.TILE_N)) *
           static_cast<double>(round_up(rows, std::max<int64_t>(kernel.TILE_M, 32))) *
           static_cast<double>(std::max<int64_t>(shape_.k, 32));
  }

  void multiply(Chunk batches, Chunk rows, Chunk columns) {
    shader::Parameters p = whole_;
    p.a = a_.at(batches.first, rows.first, 0);
    p.b = b_.at(batches.first, columns.first, 0);
    if (shape_.is_packed()) p.b_batch = u32(columns.first);
    p.result = result_.at(batches.first, rows.first, columns.first);
    p.addend = addend_.at(batches.first, rows.first, columns.first);
    p.batches = u32(batches.count);
    p.m = u32(rows.count);
    p.n = u32(columns.count);
    Shape piece = shape_;
    std::tie(piece.batches, piece.m, piece.n) = std::tie(batches.count, rows.count, columns.count);
    const int64_t tiles = count_tiles(plan_.kernel, piece);
    if (plan_.splits == 1) {
      launch_.dispatch(plan_.kernel, p, tiles);
    } else {
      multiply_in_splits(p, tiles);
    }
  }

  void multiply_in_splits(shader::Parameters p, int64_t tiles) {
    shader::Parameters parts = p;
    parts.result_column = 1;
    parts.result_row = round_up(p.n, 4);
    parts.result_batch = p.m * parts.result_row;
    parts.addend_batch = parts.addend_row = 0;
    parts.options = shader::FLOAT_RESULT;
    parts.alpha = 1;
    const int64_t quads = int64_t{p.batches} * parts.result_batch / 4;
    parts.result = launch_.scratch(plan_.splits * quads * 16);
    launch_.dispatch(plan_.kernel, parts, plan_.splits * tiles);

    p.a = parts.result;
    p.a_line = parts.result_row;
    const auto sum = shader::matmul_sum_splits(
        {.THREADS = workgroup_size(launch_.device(), 128), .TYPE = shape_.type});
    launch_.dispatch(sum, p, ceil_div(quads, sum.THREADS));
  }

  runtime::Launch& launch_;
  Shape shape_;
  Plan plan_;
  Bound result_;
  Bound a_;
  Bound b_;
  Bound addend_;
  shader::Parameters whole_{};
};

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
}

void launch_product(c10::Device device, Product product) {
  if (product.result.numel() == 0) return;
  simplify(product);
  runtime::Launch launch(device, runtime::Overlap::WhenDisjoint);
  Recorder(launch, product, device.is_privateuseone()).record();
  launch.finish();
}

}  // namespace gpuops::ops::product
