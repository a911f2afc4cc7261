#include "ops/product/recorder.h"

#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/int8/packed.h"

namespace gpuops::ops::product {
namespace {

using runtime::Chunk;
using runtime::Layout;
using runtime::Order;

constexpr const char* kOffsetFault =
    "_grouped_mm: offset {} is below the one before it, or beyond the size {}";
constexpr const char* kIndexFault = "gpuops: expert {} is outside the {} that the layer has";

// The lines of ranges that an operand has, each with a word for every side.
int64_t range_lines(const Kernel& kernel, const shader::Parameters& p, bool of_b) {
  if (!of_b && (p.options & shader::KNOWN_RANGES) != 0) return kernel.ADAPTED ? 1 : 0;
  const bool has_batches =
      kernel.GROUPING == shader::UNGROUPED || (kernel.GROUPING == shader::GROUPED_ROWS && of_b);
  const bool along_k = of_b ? bool{kernel.B_ALONG_K} : bool{kernel.A_ALONG_K};
  return int64_t{has_batches ? p.batches : 1} * RANGE_PARTS(p.k, along_k);
}

Order take(Order& order) {
  return std::exchange(order, Order::Independent);
}

}  // namespace

Recorder::Recorder(runtime::Launch& launch, const Product& product, const Shape& shape,
                   const Plan& plan, bool on_device)
    : launch_(launch),
      shape_(shape),
      plan_(plan),
      prepared_(shape.a_along_k ? product.prepared : nullptr),
      result_(bind(launch, product.result, product.packed.has_value())) {
  // Lavapipe may load from an address that no thread uses, so each is a valid one.
  const Bound unused{.address = result_.address};
  const bool packed = product.packed.has_value();
  const bool empty = product.a.numel() == 0 || (!packed && product.b.numel() == 0);
  a_ = empty ? unused : bind_a(product);
  b_ = empty || packed ? unused : bind_operand(launch, transposed(product.b), false);
  addend_ = product.addend ? bind(launch, *product.addend, packed) : unused;
  const bool grouped = product.grouping != shader::UNGROUPED;
  whole_ = {.a_batch = u32(a_.strides[kBatch]),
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
  if (grouped) {
    extras_.offsets = launch.dense(product.offsets);
    extras_.fault =
        launch.fault_slot(product.grouping == shader::INDEXED ? kIndexFault : kOffsetFault);
    extras_.choices = u32(product.b.sizes[kBatch]);
    extras_.rows = u32(packed ? product.packed->weight.rows() / extras_.choices : 0);
  }
  if (product.adapter) bind_adapter(*product.adapter);
  plan_.kernel.EPILOGUE = product.epilogue;
  // In a batched or grouped product of floats, the layout would change with the lengths.
  if (!empty && (packed || (!product.batched && !grouped && !uses_rows(plan_.kernel))))
    specialize_for_layout(on_device);
}

Bound Recorder::bind_a(const Product& product) {
  if (!product.windowed) return bind_operand(launch_, product.a, product.packed.has_value());
  const Windowed& windowed = *product.windowed;
  extras_.windows = windowed.windows;
  return {.address = launch_.dense(windowed.image),
          .item_size = windowed.image.item_size,
          .strides = {int64_t{4} * windowed.windows.tap_quads, 0, 0}};
}

void Recorder::bind_adapter(const Adapter& adapter) {
  const std::array operands{adapter.a, transposed(adapter.b)};
  for (const size_t i : {0, 1}) {
    const bool along_k = i == 0 ? shape_.a_along_k : shape_.b_along_k;
    Matrices lines = along_k ? operands[i] : transposed(operands[i]);
    if (lines.strides[kColumn] != 1) lines.layout = Layout::Dense;
    adapters_[i] = bind(launch_, lines, true);
    extras_.adapter_lines[i] = u32(adapters_[i].strides[kRow]);
    if (!along_k) std::swap(adapters_[i].strides[kRow], adapters_[i].strides[kColumn]);
  }
  extras_.rank = u32(operands[0].sizes[kColumn]);
  plan_.kernel.ADAPTED = true;
}

// The code for other layouts costs a third of the speed even where it does not run.
void Recorder::specialize_for_layout(bool on_device) {
  const shader::Parameters& p = whole_;
  const int64_t steps =
      (p.a_line | p.a_batch | (shape_.is_packed() ? 0 : p.b_line | p.b_batch)) * a_.item_size;
  Kernel& kernel = plan_.kernel;
  kernel.ALIGNED = (a_.address | b_.address | steps) % 16 == 0;
  if (!uses_matrices(kernel)) return;
  const bool has_quads = result_.address % 16 == 0 && p.result_column == 1 &&
                         (p.result_batch | p.result_row | shape_.n) % 4 == 0;
  kernel.ROW_ADDENDS = has_quads && p.addend_row != 0 && addend_.address % 16 == 0 &&
                       p.addend_column == 1 && (p.addend_batch | p.addend_row) % 4 == 0;
  kernel.PLAIN = has_quads && (p.addend_row == 0 || kernel.ROW_ADDENDS);
  // This gains a few percent. On the vulkan device, a new length must not compile a pipeline.
  kernel.WHOLE_TILES = !on_device && !shape_.is_packed() && kernel.ALIGNED &&
                       shape_.m % kernel.TILE_M == 0 && shape_.n % kernel.TILE_N == 0 &&
                       (shape_.k | plan_.split_k) % kernel.TILE_K == 0;
}

bool Recorder::has_huge_batch_stride() const {
  return std::max({a_.strides[kBatch], b_.strides[kBatch], result_.strides[kBatch],
                   addend_.strides[kBatch]}) > int64_t{UINT32_MAX};
}

// Of whole tiles. A few rows cost as much as more would, since reading `b` takes the time.
double Recorder::flops(int64_t batches, int64_t rows, int64_t columns) const {
  const Kernel& kernel = plan_.kernel;
  return 2.0 * static_cast<double>(batches * round_up(columns, kernel.TILE_N)) *
         static_cast<double>(round_up(rows, std::max<int64_t>(kernel.TILE_M, 32))) *
         static_cast<double>(std::max<int64_t>(shape_.k, 32));
}

// Groups that offsets cut share the work of one matrix.
double Recorder::flops_of_rows(int64_t batches, int64_t columns) const {
  const bool is_cut = shape_.grouping != shader::UNGROUPED && shape_.grouping != shader::INDEXED;
  return flops(is_cut ? 1 : batches, shape_.m, columns);
}

void Recorder::record(runtime::Launch& launch, std::span<Recorder> recorders) {
  double flops = 0;
  bool fits = recorders.size() > 1;
  for (const Recorder& each : recorders) {
    flops += each.flops_of_rows(each.shape_.batches, each.shape_.n);
    fits &= !each.has_huge_batch_stride() && each.shape_.m <= runtime::ChunkRule().max_rows;
  }
  if (!fits || launch.step_for(2, flops, 1) < 2) {
    for (Recorder& each : recorders) each.record_in_pieces();
    return;
  }
  const auto record_all = [&](Chunk /*all*/) {
    c10::SmallVector<Piece, 6> pieces;
    for (Recorder& each : recorders)
      pieces.push_back(
          each.piece({0, each.shape_.batches}, {0, each.shape_.m}, {0, each.shape_.n}));
    for (const auto stage : {&Recorder::prepare, &Recorder::multiply, &Recorder::sum_splits}) {
      Order order = Order::AfterEarlier;
      for (size_t i = 0; i < recorders.size(); ++i) (recorders[i].*stage)(pieces[i], order);
    }
  };
  launch.for_chunks(1, {}, record_all, {.flops = flops});
}

// Each fits one submission. Even one row of tiles may not, as with a vocabulary.
void Recorder::record_in_pieces() {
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
      const auto record_rows = [&](Chunk rows) {
        const Piece own = piece(batches, rows, columns);
        for (const auto stage : {&Recorder::prepare, &Recorder::multiply, &Recorder::sum_splits}) {
          Order order = Order::AfterEarlier;
          (this->*stage)(own, order);
        }
      };
      launch_.for_chunks(
          shape_.m, {}, record_rows,
          {.multiple = row_multiple, .flops = flops_of_rows(batches.count, columns.count)});
    }
  }
}

Recorder::Piece Recorder::piece(Chunk batches, Chunk rows, Chunk columns) {
  const Kernel& kernel = plan_.kernel;
  Shape own = shape_;
  std::tie(own.batches, own.m, own.n) = std::tie(batches.count, rows.count, columns.count);
  Piece piece{whole_, count_tiles(kernel, own)};
  shader::Parameters& p = piece.p;
  p.a = a_.at(batches.first, rows.first, 0);
  p.b = b_.at(batches.first, columns.first, 0);
  if (shape_.is_packed()) p.b_batch = u32(columns.first);
  p.result = result_.at(batches.first, rows.first, columns.first);
  p.addend = addend_.at(batches.first, rows.first, columns.first);
  p.batches = u32(batches.count);
  p.m = u32(rows.count);
  p.n = u32(columns.count);
  if (plan_.splits > 1)
    piece.parts = launch_.scratch(plan_.splits * own.batches * own.m * round_up(own.n, 4) * 4);
  if (uses_dots(kernel)) {
    const uint32_t block = kernel.BLOCK;
    const auto found = find_prepared(own.m, block);
    piece.is_prepared = found.has_value();
    piece.prepared =
        found ? *found : room_to_prepare(own.m, block, own.m * own.k / block * (block + 12));
  }
  const auto known = kernel.SCALED ? find_prepared(own.m, 0) : std::nullopt;
  if (known) p.options |= shader::KNOWN_RANGES;
  if (kernel.SCALED) {
    const int64_t words =
        range_lines(kernel, p, false) * own.m + range_lines(kernel, p, true) * own.n;
    p.extras = extras_.ranges = piece.prepared = room_to_prepare(own.m, 0, 4 * words);
    extras_.known_ranges = known.value_or(piece.prepared);
  }
  extras_.adapters[0] = adapters_[0].at(0, rows.first, 0);
  extras_.adapters[1] = adapters_[1].at(0, columns.first, 0);
  extras_.windows.first_row = u32(rows.first);
  if (kernel.ADAPTED || kernel.WINDOWED || known || shape_.grouping != shader::UNGROUPED)
    p.extras = launch_.constants(extras_);
  return piece;
}

std::optional<Address> Recorder::find_prepared(int64_t rows, uint32_t block) {
  if (prepared_ == nullptr || !prepared_->memory.defined() || prepared_->block != block ||
      rows != shape_.m) {
    return std::nullopt;
  }
  return launch_.dense(runtime::read(prepared_->memory));
}

Address Recorder::room_to_prepare(int64_t rows, uint32_t block, int64_t bytes) {
  // An adapter's values would count among the ranges of `a`.
  if (prepared_ == nullptr || prepared_->memory.defined() || rows != shape_.m ||
      plan_.kernel.ADAPTED)
    return launch_.scratch(bytes);
  prepared_->memory = at::empty({bytes}, at::device(prepared_->device).dtype(at::kByte));
  prepared_->block = block;
  return launch_.dense(runtime::write(prepared_->memory));
}

void Recorder::prepare(const Piece& piece, Order& order) {
  const Kernel& kernel = plan_.kernel;
  const shader::Parameters& p = piece.p;
  if (kernel.SCALED) {
    const Kernel ranges = plan_ranges(launch_.device(), kernel);
    const auto groups = [&](bool of_b, bool along_k, int64_t sides) {
      return range_lines(kernel, p, of_b) *
             ceil_div(sides, along_k ? u32(ranges.TILE_M) : u32(ranges.TILE_N));
    };
    launch_.dispatch(ranges, p,
                     groups(false, kernel.A_ALONG_K, p.m) + groups(true, kernel.B_ALONG_K, p.n),
                     take(order));
  } else if (uses_dots(kernel) && !piece.is_prepared) {
    // Each block is a row to the quantizer, and a tile.
    const uint32_t block = kernel.BLOCK;
    const uint64_t blocks = uint64_t{p.m} * p.k / block;
    const Address scales = piece.prepared + blocks * block;
    int8::dispatch_quantize(launch_, shape_.type, int8::packing::SYMMETRIC,
                            {.x = {.address = p.a,
                                   .run_stride = uint64_t{2} * p.a_line,
                                   .row_stride = uint64_t{2} * block,
                                   .run_length = p.k / block},
                             .tiles = {piece.prepared, 1, block, 1, static_cast<uint32_t>(blocks)},
                             .sums = scales + 4 * blocks,
                             .scale = scales,
                             .offset = scales + 8 * blocks,
                             .rows = static_cast<uint32_t>(blocks),
                             .columns = block});
  }
}

void Recorder::multiply(const Piece& piece, Order& order) {
  shader::Parameters p = piece.p;
  if (uses_dots(plan_.kernel)) p.a = piece.prepared;
  if (plan_.splits > 1) {
    p.result = piece.parts;
    p.result_column = 1;
    p.result_row = round_up(p.n, 4);
    p.result_batch = p.m * p.result_row;
    p.addend_batch = p.addend_row = 0;
    p.options = shader::FLOAT_RESULT | (p.options & shader::KNOWN_RANGES);
    p.alpha = 1;
  }
  launch_.dispatch(plan_.kernel, p, plan_.splits * piece.tiles, take(order));
}

void Recorder::sum_splits(const Piece& piece, Order& order) {
  if (plan_.splits == 1) return;
  shader::Parameters p = piece.p;
  p.a = piece.parts;
  p.a_line = round_up(p.n, 4);
  const auto sum = shader::matmul_sum_splits({.THREADS = workgroup_size(launch_.device(), 128),
                                              .TYPE = shape_.type,
                                              .EPILOGUE = plan_.kernel.EPILOGUE});
  const int64_t quads = int64_t{p.batches} * p.m * p.a_line / 4;
  launch_.dispatch(sum, p, ceil_div(quads, sum.THREADS), take(order));
}

}  // namespace gpuops::ops::product
