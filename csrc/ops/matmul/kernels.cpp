// Records the matrix product's kernels.
#include "ops/matmul/op.h"
#include "ops/matmul/plan.h"

namespace gpuops::ops::matmul {
namespace {

using bridge::Layout;

// A matrix where the kernel finds it.
struct Bound {
  Address address = 0;
  int64_t row_bytes = 0;
  int64_t column_bytes = 0;
  uint32_t line_stride = 0;
  bool contiguous_rows = true;

  Address at(int64_t row, int64_t column) const {
    return address + row * row_bytes + column * column_bytes;
  }
};

Bound bind(bridge::Launch& launch, const bridge::View& view) {
  if (view.numel() == 0) return {};
  const auto bound = launch.in_place(view);
  TORCH_CHECK(bound, "gpuops: ", launch.device().name, " cannot address a matrix of ", view.bytes(),
              " bytes in one piece; if it is not that large, set GPUOPS_DISABLE=host_import");
  const bool contiguous_rows = view.strides[1] == 1;
  return {bound->address, view.strides[0] * view.item_size, view.strides[1] * view.item_size,
          u32(view.strides[contiguous_rows ? 0 : 1]), contiguous_rows};
}

}  // namespace

void launch_product(const Tensor& result, const Tensor& a, const Tensor& b, const Tensor& addend) {
  const int64_t m = a.size(0);
  const int64_t k = a.size(1);
  const int64_t n = b.size(1);
  const std::array views{bridge::write(result, Layout::Strided), bridge::read(a, Layout::Strided),
                         bridge::read(b, Layout::Strided), bridge::read(addend, Layout::Strided)};

  bridge::Launch launch(result.device());
  const DeviceInfo& device = launch.device();
  const Bound out = bind(launch, views[0]);
  const Bound left = bind(launch, views[1]);
  const Bound right = bind(launch, views[2]);
  Bound added = bind(launch, views[3]);
  if (addend.defined() && addend.size(0) == 1) added.row_bytes = added.line_stride = 0;

  // One plan for the whole product, so that its bits do not depend on how it is cut.
  Plan whole = plan(device, {float_type(a), m, n, k});
  Kernel& kernel = whole.kernel;
  const bool split = whole.split_k < k;
  const int64_t layers = split ? ceil_div(k, whole.split_k) : 1;
  kernel.FLOAT_RESULT = split || result.scalar_type() == at::kFloat;
  kernel.ADDEND = !split && addend.defined();
  kernel.A_ALONG_K = left.contiguous_rows;
  kernel.B_ALONG_K = !right.contiguous_rows;

  const auto multiply = [&](bridge::Chunk chunk, bridge::Chunk columns) {
    const int64_t layer_stride = round_up(columns.count, 8);
    const int64_t layer_bytes = chunk.count * layer_stride * 4;
    const shader::Parameters p{
        .a = left.at(chunk.first, 0),
        .b = right.at(0, columns.first),
        .result = split ? launch.scratch(layers * layer_bytes) : out.at(chunk.first, columns.first),
        .addend = added.at(chunk.first, columns.first),
        .split_bytes = static_cast<uint64_t>(layer_bytes),
        .a_stride = left.line_stride,
        .b_stride = right.line_stride,
        .result_stride = split ? u32(layer_stride) : out.line_stride,
        .addend_stride = added.line_stride,
        .m = u32(chunk.count),
        .n = u32(columns.count),
        .k = u32(k),
        .split_k = u32(whole.split_k)};
    launch.dispatch(kernel, p,
                    layers * ceil_div(p.m, kernel.TILE_M) * ceil_div(p.n, kernel.TILE_N));
    if (!split) return;
    const auto sum = shader::matmul_sum_splits({.THREADS = workgroup_size(device, 256),
                                                .TYPE = float_type(result),
                                                .ADDEND = addend.defined()});
    const int64_t row_quads = ceil_div(columns.count, 4);
    launch.dispatch(sum,
                    {.values = p.result,
                     .addend = p.addend,
                     .result = out.at(chunk.first, columns.first),
                     .layer_bytes = p.split_bytes,
                     .value_stride = p.result_stride,
                     .addend_stride = p.addend_stride,
                     .result_stride = out.line_stride,
                     .layers = u32(layers),
                     .rows = p.m,
                     .row_quads = u32(row_quads)},
                    ceil_div(chunk.count * row_quads, sum.THREADS));
  };
  // One row of tiles may already be too much for a submission, as with a large vocabulary.
  const double column_flops = 2.0 * kernel.TILE_M * static_cast<double>(k);
  const int64_t step = launch.step_for(n, column_flops * static_cast<double>(n), kernel.TILE_N);
  for (int64_t first = 0; first < n; first += step) {
    const bridge::Chunk columns{first, std::min(step, n - first)};
    const int64_t tile_columns = ceil_div(m, kernel.TILE_M) * columns.count;
    launch.for_chunks(
        m, {}, [&](bridge::Chunk rows) { multiply(rows, columns); },
        {.multiple = kernel.TILE_M, .flops = column_flops * static_cast<double>(tile_columns)});
  }
  launch.finish();
}

}  // namespace gpuops::ops::matmul
