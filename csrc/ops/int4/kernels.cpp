// Records the 4-bit kernels.
#include "ops/int4/op.h"
#include "ops/int4/plan.h"
#include "ops/rows.h"

namespace gpuops::ops::int4 {
namespace {

using runtime::Chunk;
using runtime::Launch;
using runtime::Layout;
using runtime::View;

// The kernels read codes a vector at a time.
Tensor aligned(const Tensor& codes) {
  return reinterpret_cast<uintptr_t>(codes.const_data_ptr()) % 16 == 0 ? codes : codes.clone();
}

struct PackedView {
  View codes;
  View scales;
  int64_t columns;

  int64_t group_words() const { return codes.sizes[2] / 4; }

  shader::Packed bind(Launch& launch, Chunk rows) const {
    return {.codes = launch.dense(codes.narrow(0, rows.first, rows.count)),
            .scales = launch.dense(scales.narrow(0, rows.first, rows.count)),
            .rows = u32(rows.count),
            .columns = u32(columns),
            .groups = u32(codes.sizes[1]),
            .group_words = u32(group_words())};
  }
};

using ConvertShader = vulkan::Shader<shader::ConvertParameters, shader::Constants>;

// `flops` are for each element.
void convert(const ConvertShader& shader_of, const PackedView& packed, const Tensor& matrix,
             const View& floats, int64_t row_threads, double flops) {
  if (matrix.numel() == 0) return;
  Launch launch(matrix.device(), runtime::Overlap::WhenDisjoint);
  auto kernel =
      shader_of({.THREADS = workgroup_size(launch.device(), 128), .TYPE = float_type(matrix)});
  const auto convert_chunk = [&](Chunk chunk) {
    const shader::ConvertParameters p{.packed = packed.bind(launch, chunk),
                                      .floats = launch.rows(floats, chunk)};
    kernel.WHOLE_VECTORS = has_whole_vectors(p.floats, packed.columns * floats.item_size);
    launch.dispatch(kernel, p, ceil_div(chunk.count * row_threads, kernel.THREADS));
  };
  launch.for_chunks(matrix.size(0), {packed.codes, packed.scales, floats}, convert_chunk,
                    {.max_rows = std::max<int64_t>(kGiB / row_threads, 1),
                     .flops = flops * static_cast<double>(matrix.numel())});
  launch.finish();
}

}  // namespace

void launch_quantize(const Tensor& weight, const Packed& packed) {
  convert(shader::quantize_pack_int4,
          {runtime::write(packed.data), runtime::write(packed.scale), packed.columns}, weight,
          runtime::read(weight, Layout::Rows), packed.scale.size(1), 400);
}

void launch_dequantize(const Packed& packed, const Tensor& result) {
  const Tensor codes = aligned(packed.data);
  const PackedView view{runtime::read(codes), runtime::read(packed.scale), packed.columns};
  convert(shader::dequantize_int4, view, result, runtime::write(result, Layout::Rows),
          packed.scale.size(1) * view.group_words(), 0);
}

void launch_few_rows(const Tensor& x, const Packed& weight, const Tensor& bias,
                     const Tensor& result) {
  const Tensor codes = aligned(weight.data);
  const PackedView view{runtime::read(codes), runtime::read(weight.scale), weight.columns};
  const int64_t features = codes.size(0);
  const int64_t rows = result.numel() / features;

  Launch launch(result.device(), runtime::Overlap::WhenDisjoint);
  RowsKernel kernel =
      plan_rows(launch.device(), float_type(x), rows, features, weight.columns, 2 * codes.size(2));
  const runtime::Rows floats = launch.rows(runtime::read(x, Layout::Rows), {0, rows});
  const Address biases = launch.dense(runtime::read(bias));
  const Address results = launch.dense(runtime::write(result));
  kernel.BIAS_TYPE = float_type(bias);
  kernel.WHOLE_VECTORS = has_whole_vectors(floats, weight.columns * x.element_size());
  const int64_t tile_features = int64_t{kernel.THREADS} / kernel.LANES * kernel.FEATURES;
  const auto multiply_chunk = [&](Chunk chunk) {
    const shader::LinearParameters p{
        .weight = view.bind(launch, chunk),
        .x = floats,
        .bias = bias.defined() ? biases + chunk.first * bias.element_size() : 0,
        .result = results + chunk.first * result.element_size(),
        .result_stride = u32(features),
        .rows = u32(rows)};
    launch.dispatch(kernel, p, ceil_div(chunk.count, tile_features) * ceil_div(rows, kernel.ROWS));
  };
  // Decoding a weight costs as much as four more rows.
  const double flops = 2.0 * static_cast<double>((2 * rows + 4) * features * weight.columns);
  launch.for_chunks(features, {view.codes, view.scales}, multiply_chunk, {.flops = flops});
  launch.finish();
}

}  // namespace gpuops::ops::int4
