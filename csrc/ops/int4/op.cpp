// The 4-bit format, its quantizer, and its public ops.
#include "shaders/int4/quantize_pack_int4.comp"

#include "ops/product/packed.h"
#include "ops/registration.h"
#include "ops/rows.h"

namespace gpuops::ops::int4 {
namespace {

using product::Packed;

constexpr const char* kLinear = "int4_linear";
// A thread quantizes a whole group.
constexpr int64_t kLargestGroup = 1024;

c10::SymInt groups_for(const char* op, const c10::SymInt& columns, int64_t group_size) {
  TORCH_CHECK(group_size >= 16 && group_size <= kLargestGroup && group_size % 16 == 0, op,
              ": expected group_size to be a multiple of 16 from 16 to ", kLargestGroup, ", got ",
              group_size);
  TORCH_SYM_CHECK(columns.sym_ge(0), op, ": expected columns of 0 or more, got ", columns);
  return (columns + (group_size - 1)) / group_size;
}

Packed describe(const Checker& check, at::TensorList fields, const c10::SymInt& columns) {
  const Tensor& data = fields.at(0);
  const Tensor& scale = fields.at(1);
  check.dtype("data", data, at::kChar);
  check.dtype("scale", scale, at::kBFloat16);
  TORCH_CHECK(data.dim() == 3, check.op(),
              ": expected data to have shape [rows, groups, group_size / 2], got ",
              data.sym_sizes());
  const int64_t group_bytes = data.sym_size(2).guard_int(__FILE__, __LINE__);
  const c10::SymInt groups = groups_for(check.op(), columns, 2 * group_bytes);
  check.shape("data", data, {data.sym_size(0), groups, group_bytes});
  check.shape("scale", scale, {data.sym_size(0), groups});
  return {
      {.format = INT4_GROUPS, .longest_run = 32, .group = 2 * group_bytes}, data, {scale}, columns};
}

const product::Format kFormat("int4", "scale", describe);

void launch_quantize(const Tensor& weight, const Packed& packed) {
  const runtime::View floats = runtime::read(weight, runtime::Layout::Rows);
  const int64_t groups = packed.codes.size(1);
  runtime::Launch launch(weight.device(), runtime::Overlap::WhenDisjoint);
  auto kernel = shaders::int4::quantize_pack_int4(
      {.THREADS = workgroup_size(launch.device(), 128), .TYPE = float_type(weight)});
  const auto quantize_chunk = [&](runtime::Chunk rows) {
    const shaders::int4::Parameters p{packed.part(rows).bind(launch, runtime::Access::Write),
                                      launch.rows(floats, rows), u32(rows.count),
                                      u32(weight.size(1))};
    kernel.WHOLE_VECTORS = has_whole_vectors(p.floats, p.columns * floats.item_size);
    launch.dispatch(kernel, p, ceil_div(rows.count * groups, kernel.THREADS));
  };
  launch.for_chunks(
      weight.size(0), {runtime::write(packed.codes), floats}, quantize_chunk,
      {.max_rows = ceil_div(kGiB, groups), .flops = 400 * static_cast<double>(weight.numel())});
  launch.finish();
}

template <bool kMeta>
std::tuple<Tensor, Tensor> quantize(const Tensor& weight, int64_t group_size) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Checker check("quantize_pack_int4", "weight", weight);
  check.floating("weight", weight);
  TORCH_CHECK(weight.dim() == 2, check.op(), ": expected weight to have shape [N, K], got ",
              weight.sym_sizes());
  const c10::SymInt rows = weight.sym_size(0);
  const c10::SymInt groups = groups_for(check.op(), weight.sym_size(1), group_size);
  if (!kMeta) {
    check.dimension("rows", weight.size(0));
    check.dimension("columns", weight.size(1));
  }
  const Tensor data = result_beside<kMeta>(weight, {rows, groups, group_size / 2}, at::kChar);
  const Tensor scale = result_beside<kMeta>(weight, {rows, groups}, at::kBFloat16);
  if (!kMeta && weight.numel() > 0)
    launch_quantize(weight, describe(check, {data, scale}, weight.size(1)));
  return {data, scale};
}

template <bool kMeta>
Tensor dequantize(const Tensor& data, const Tensor& scale, c10::SymInt columns,
                  std::optional<at::ScalarType> dtype) {
  const Checker check("dequantize_int4", "data", data);
  return product::dequantize(check, describe(check, {data, scale}, columns), dtype, kMeta);
}

template <bool kMeta>
Tensor linear(const Tensor& x, const Tensor& data, const Tensor& scale, c10::SymInt columns,
              const OptionalTensor& bias) {
  return product::linear(kLinear, kFormat, x, {data, scale}, columns, bias, kMeta);
}

Tensor linear_autograd(const Tensor& x, const Tensor& data, const Tensor& scale,
                       c10::SymInt columns, const OptionalTensor& bias) {
  static const auto op = find_op<decltype(linear<false>)>("gpuops::int4_linear");
  return product::frozen_linear(kLinear, kFormat, x, {data, scale}, bias,
                                [&] { return op.call(x, data, scale, columns, bias); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  const std::string packed = "Tensor data, Tensor scale, SymInt columns";
  m.def("quantize_pack_int4(Tensor weight, *, int group_size=32) -> (Tensor data, Tensor scale)");
  m.def(schema("dequantize_int4(", packed, ", ScalarType? dtype=None) -> Tensor"));
  m.def(schema("int4_linear(Tensor x, ", packed, ", Tensor? bias=None) -> Tensor"));
  // Like a cast to an integer type, it takes any input and its results carry no gradient.
  implement<&quantize<false>, &quantize<true>>(m, "quantize_pack_int4",
                                               torch::CppFunction::makeFallthrough());
  implement<&dequantize<false>, &dequantize<true>>(m, "dequantize_int4");
  implement<&linear<false>, &linear<true>>(m, kLinear, torch::CppFunction(&linear_autograd));
  product::follow_autocast(m, kLinear);
}

}  // namespace gpuops::ops::int4
