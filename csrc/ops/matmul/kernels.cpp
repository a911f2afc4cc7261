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
  uint32_t line_stride = 0;
  bool contiguous_rows = true;

  Address row(int64_t index) const { return address + index * row_bytes; }
};

Bound bind(bridge::Launch& launch, const bridge::View& view) {
  if (view.numel() == 0) return {};
  const auto bound = launch.in_place(view);
  TORCH_CHECK(bound, "gpuops: ", launch.device().name, " cannot address a matrix of ", view.bytes(),
              " bytes in one piece; if it is not that large, set GPUOPS_DISABLE=host_import");
  const bool contiguous_rows = view.strides[1] == 1;
  return {bound->address, view.strides[0] * view.item_size,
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
  if (addend.defined() && addend.size(0) == 1) added = {.address = added.address};

  const auto multiply_chunk = [&](bridge::Chunk chunk) {
    auto [kernel, tiles, split_k] = plan(device, {float_type(a), chunk.count, n, k});
    const bool split = split_k < k;
    const int64_t layers = split ? ceil_div(k, split_k) : 1;
    const int64_t layer_stride = round_up(n, 8);
    const int64_t layer_bytes = chunk.count * layer_stride * 4;
    const shader::Parameters p{
        .a = left.row(chunk.first),
        .b = right.address,
        .result = split ? launch.scratch(layers * layer_bytes) : out.row(chunk.first),
        .addend = added.row(chunk.first),
        .split_bytes = static_cast<uint64_t>(layer_bytes),
        .a_stride = left.line_stride,
        .b_stride = right.line_stride,
        .result_stride = split ? u32(layer_stride) : out.line_stride,
        .addend_stride = added.line_stride,
        .m = u32(chunk.count),
        .n = u32(n),
        .k = u32(k),
        .split_k = u32(split_k)};
    kernel.FLOAT_RESULT = split || result.scalar_type() == at::kFloat;
    kernel.ADDEND = !split && addend.defined();
    kernel.A_ALONG_K = left.contiguous_rows;
    kernel.B_ALONG_K = !right.contiguous_rows;
    launch.dispatch(kernel, p, tiles * layers);
    if (!split) return;
    const auto sum = shader::matmul_sum_splits({.THREADS = workgroup_size(device, 256),
                                                .TYPE = float_type(result),
                                                .ADDEND = addend.defined()});
    const int64_t row_quads = ceil_div(n, 4);
    launch.dispatch(sum,
                    {.values = p.result,
                     .addend = p.addend,
                     .result = out.row(chunk.first),
                     .layer_bytes = p.split_bytes,
                     .value_stride = p.result_stride,
                     .addend_stride = p.addend_stride,
                     .result_stride = out.line_stride,
                     .layers = u32(layers),
                     .rows = p.m,
                     .row_quads = u32(row_quads)},
                    ceil_div(chunk.count * row_quads, sum.THREADS));
  };
  launch.for_chunks(m, {}, multiply_chunk,
                    {.multiple = plan_kernel(device, {float_type(a), m, n, k}).TILE_M,
                     .flops = 2.0 * static_cast<double>(m * n) * static_cast<double>(k)});
  launch.finish();
}

}  // namespace gpuops::ops::matmul
