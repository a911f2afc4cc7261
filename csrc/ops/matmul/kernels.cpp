// Chooses and dispatches the matrix product's kernels. See shaders/matmul/matmul.glsl.
#include <algorithm>

#include "ops/khr_product.h"
#include "ops/matmul/op.h"

namespace gpuops::ops::matmul {
namespace {

using bridge::Address;
using bridge::Layout;
using bridge::tuned;

struct Parameters {
  Address a;
  Address b;
  Address result;
  Address addend;
  uint64_t split_bytes;
  uint32_t a_stride;
  uint32_t b_stride;
  uint32_t result_stride;
  uint32_t addend_stride;
  uint32_t m;
  uint32_t n;
  uint32_t k;
  uint32_t split_k;
};

struct SumParameters {
  Address values;
  Address addend;
  Address result;
  uint64_t layer_bytes;
  uint32_t value_stride;
  uint32_t addend_stride;
  uint32_t result_stride;
  uint32_t layers;
  uint32_t rows;
  uint32_t row_quads;
};

struct Plan {
  bridge::Kernel kernel;  // without the constants that all the kernels share
  vulkan::MatrixShape tile;
  bool khr = false;
};

Plan plan_product(const bridge::DeviceInfo& device, at::ScalarType type, int64_t k) {
  const bool half = type == at::kHalf;
  const vulkan::MatrixShape shape = half ? device.float16_shape : device.bfloat16_shape;
  const std::string_view khr = half ? "matmul_khr_float16" : "matmul_khr_bfloat16";
  if (type != at::kFloat && can_run_khr(device, khr, shape) && tuned("matmul.extensions", 1) > 0) {
    // Lavapipe takes many seconds to compile more matrices.
    const uint32_t across = device.is_software() || device.max_shared_bytes < 24 * kKiB ? 4 : 8;
    // Steps of a whole cache line are a quarter faster.
    const uint32_t tile_k = u32(tuned("matmul.k", device.max_shared_bytes >= 40 * kKiB ? 64 : 32));
    Plan plan{{khr}, {across * shape.m, across * shape.n, tile_k}, true};
    KhrProduct{shape}.configure(plan.kernel, device);
    return plan;
  }
  const bool roomy = device.max_threads >= 256 && device.max_shared_bytes >= 32 * kKiB;
  const uint32_t side = u32(tuned("matmul.side", roomy && !device.is_software() ? 128 : 64));
  // Lavapipe compiles short steps much sooner, but its version 22 ends long loops early.
  const uint32_t tile_k = device.is_software() && side == 64 && k <= 65536 ? 8 : 16;
  return {{"matmul", side * side / 64}, {side, side, tile_k}};
}

// A small result has too few tiles to fill a GPU, so several workgroups share each one's sum.
int64_t splits_for(const bridge::DeviceInfo& device, int64_t tiles, int64_t k) {
  const int64_t wanted = device.is_software() || tiles >= 256 ? 1 : 512 / tiles;
  return tuned("matmul.splits", std::clamp<int64_t>(k / 1024, 1, std::min<int64_t>(wanted, 32)));
}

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
  const bridge::DeviceInfo& device = launch.device();
  const Plan plan = plan_product(device, a.scalar_type(), k);
  const Bound out = bind(launch, views[0]);
  const Bound left = bind(launch, views[1]);
  const Bound right = bind(launch, views[2]);
  Bound added = bind(launch, views[3]);
  if (addend.defined() && addend.size(0) == 1) added = {.address = added.address};

  const auto multiply_chunk = [&](bridge::Chunk chunk) {
    const int64_t tiles = ceil_div(chunk.count, plan.tile.m) * ceil_div(n, plan.tile.n);
    const int64_t split_k =
        round_up(ceil_div(std::max<int64_t>(k, 1), splits_for(device, tiles, k)), plan.tile.k);
    const bool split = split_k < k;
    const int64_t layers = split ? ceil_div(k, split_k) : 1;
    const int64_t layer_stride = round_up(n, 8);
    const int64_t layer_bytes = chunk.count * layer_stride * 4;
    const Parameters p{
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
    const bool native_half = device.features.native_half;
    bridge::Kernel kernel = plan.kernel;
    kernel.set_from(1, {float_type(a), native_half, split || result.scalar_type() == at::kFloat,
                        !split && addend.defined(), left.contiguous_rows, !right.contiguous_rows,
                        plan.tile.m, plan.tile.n, plan.tile.k});
    kernel.set_from(KhrProduct::kWholeTilesId, {plan.khr && k > 0 && p.m % plan.tile.m == 0 &&
                                                n % plan.tile.n == 0 && k % plan.tile.k == 0});
    launch.dispatch(kernel, p, tiles * layers);
    if (!split) return;
    const uint32_t threads = workgroup_size(device, 256, 256);
    const int64_t row_quads = ceil_div(n, 4);
    launch.dispatch(
        {"matmul_sum_splits", threads, {float_type(result), native_half, addend.defined()}},
        SumParameters{p.result, p.addend, out.row(chunk.first), p.split_bytes, p.result_stride,
                      p.addend_stride, out.line_stride, u32(layers), p.m, u32(row_quads)},
        ceil_div(chunk.count * row_quads, threads));
  };
  launch.for_chunks(m, {}, multiply_chunk,
                    {.multiple = plan.tile.m,
                     .flops = 2.0 * static_cast<double>(m * n) * static_cast<double>(k)});
  launch.finish();
}

}  // namespace gpuops::ops::matmul
