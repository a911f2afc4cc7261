// Int8Linear's rotation of `vulkan` tensors and of a few CPU rows.
// See python/gpuops/nn/_int8/rotation.py.
#include "shaders/int8/rotate_rows.comp"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty.h>

#include <bit>
#include <cmath>

#include "ops/autograd.h"
#include "ops/checks.h"
#include "ops/meanings.h"
#include "ops/registration.h"
#include "runtime/storage.h"

namespace gpuops::ops {
namespace {

constexpr const char* kOp = "_rotate_rows";

// One pass of the fast Walsh-Hadamard transform, over elements `gap` apart. `to` may be `from`.
void mix_fours(float* to, const float* from, int64_t count, int64_t gap, float scale) {
  for (int64_t first = 0; first < count; first += 4 * gap) {
    for (int64_t i = first; i < first + gap; ++i) {
      const float a = from[i] * scale;
      const float b = from[i + gap] * scale;
      const float c = from[i + 2 * gap] * scale;
      const float d = from[i + 3 * gap] * scale;
      to[i] = (a + b) + (c + d);
      to[i + gap] = (a - b) + (c - d);
      to[i + 2 * gap] = (a + b) - (c + d);
      to[i + 3 * gap] = (a - b) - (c - d);
    }
  }
}

Tensor rotate_on_device(const Tensor& x, int64_t block_size) {
  const Tensor source = aligned(x);
  Tensor result = at::empty(x.sizes(), x.options());
  const runtime::View from = runtime::read(source).coalesced();
  const runtime::View to = runtime::write(result).coalesced();
  runtime::Launch launch(x.device(), runtime::Overlap::WhenDisjoint);
  const uint32_t threads = workgroup_size(launch.device(), 128);
  const auto rotate_chunk = [&](runtime::Chunk chunk) {
    const Address rows = launch.dense(from.narrow(0, chunk.first, chunk.count));
    const Address rotated = launch.dense(to.narrow(0, chunk.first, chunk.count));
    const uint64_t bytes = chunk.count * from.item_size;
    launch.describe(Rotation{float_type(x), u32(block_size), {rows, bytes}, {rotated, bytes}});
    launch.dispatch(shaders::rotation::rotate_rows(
                        {.THREADS = threads, .TYPE = float_type(x), .ROTATION = block_size}),
                    {.x = rows, .result = rotated, .count = u32(chunk.count)},
                    ceil_div(chunk.count * from.item_size, 16 * threads));
  };
  launch.for_chunks(x.numel(), {from, to}, rotate_chunk,
                    {.multiple = std::max<int64_t>(block_size, 8), .max_rows = kGiB});
  launch.finish();
  return result;
}

template <bool kMeta>
Tensor rotate_rows(const Tensor& x, int64_t block_size) {
  if (kMeta) return at::empty_symint(x.sym_sizes(), x.options());
  const auto size = static_cast<uint64_t>(block_size);
  TORCH_CHECK(!x.is_cuda() && x.dim() > 0 && block_size >= 4 && block_size <= 256 &&
                  std::has_single_bit(size) && std::countr_zero(size) % 2 == 0 &&
                  x.size(-1) % block_size == 0,
              kOp, ": expected CPU or vulkan rows of whole blocks of 4, 16, 64 or 256, got shape ",
              x.sizes(), " on ", x.device(), " and blocks of ", block_size);
  TORCH_CHECK(runtime::lies_within_storage(x), kOp, ": expected x to lie within its storage");
  if (!x.is_cpu()) {
    Checker("Int8Linear", "x", x).floating("x", x);
    return rotate_on_device(x, block_size);
  }
  const Tensor floats = x.to(at::kFloat).contiguous();
  const Tensor result = at::empty(x.sizes(), floats.options());
  auto* rotated = result.mutable_data_ptr<float>();
  // Scaling first keeps the sums from overflowing where the result would not.
  mix_fours(rotated, floats.const_data_ptr<float>(), x.numel(), 1,
            1 / std::sqrt(static_cast<float>(block_size)));
  for (int64_t gap = 4; gap < block_size; gap *= 4) mix_fours(rotated, rotated, x.numel(), gap, 1);
  return result.to(x.scalar_type());
}

Tensor differentiable(const Tensor& x, int64_t block_size);

Tensor below_autograd(const Tensor& x, int64_t block_size) {
  static const auto op = find_op<decltype(rotate_rows<false>)>("gpuops::_rotate_rows");
  const at::AutoDispatchBelowADInplaceOrView below;
  return op.call(x, block_size);
}

// The matrix is symmetric, so the gradient is rotated like the input.
struct Rotate : torch::autograd::Function<Rotate> {
  static Tensor forward(AutogradContext* context, const Tensor& x, int64_t block_size) {
    context->saved_data["block_size"] = block_size;
    return below_autograd(x, block_size);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    return {differentiable(grads[0], context->saved_data["block_size"].toInt()), Tensor()};
  }
};

Tensor differentiable(const Tensor& x, int64_t block_size) {
  return needs_grad("Int8Linear", x) ? Rotate::apply(x, block_size) : below_autograd(x, block_size);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  // Saved modules name these, so their schemas are as fixed as public ones.
  m.def("_rotate_rows(Tensor x, int block_size) -> Tensor");
  implement<&rotate_rows<false>, &rotate_rows<true>>(m, kOp, torch::CppFunction(&differentiable));
  // Checks a traced layer's rotation. TorchScript would drop torch's own op as dead code.
  m.def(torch::schema("_assert_async(Tensor condition, str message) -> ()",
                      c10::AliasAnalysisKind::CONSERVATIVE),
        [](const Tensor& condition, std::string_view message) {
          at::_assert_async(condition, message);
        });
}

}  // namespace gpuops::ops
