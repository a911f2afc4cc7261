// ATen's softmax and its logarithm, with their gradients.
#include "shaders/norm/softmax.comp"

#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/checks.h"

namespace gpuops::ops {
namespace {

using device::decline_if;

// Along the last dimension. `gradient` is undefined in forward.
Tensor of_rows(bool logarithm, const Tensor& given, const Tensor& gradient, at::ScalarType type) {
  Tensor result = at::empty(given.sizes(), given.options().dtype(type));
  if (result.numel() == 0) return result;
  const int64_t width = given.dim() == 0 ? 1 : given.size(-1);
  const int64_t rows = given.numel() / width;
  decline_if(width > kMaxDimension || rows > kMaxDimension);
  const std::array inputs{aligned(given), aligned(gradient)};
  const int64_t items = type == at::kFloat || given.dtype() == at::kFloat ? 4 : 8;
  const int64_t vectors = ceil_div(width, items);

  runtime::Launch launch(result.device());
  const DeviceInfo& device = launch.device();
  // Lavapipe ends a thread's loops after 65,535 steps in all.
  const uint32_t threads = workgroup_size(device, 256);
  decline_if(device.tuning.short_loops && vectors > int64_t{16384} * threads);
  const int64_t batch = device.tuning.few_registers ? 1 : 4;
  const int64_t each = device.tuning.few_cores ? 64 : rows < 1024 ? 1 : batch;
  const uint32_t lanes = std::bit_ceil(u32(std::min<int64_t>(
      std::max(ceil_div(vectors, each), std::min<int64_t>(vectors, 8)), threads)));
  auto kernel = shaders::softmax::softmax(
      {.THREADS = threads,
       .TYPE = float_type(result),
       .LOGARITHM = logarithm,
       .INPUT = float_type(given),
       .BACKWARD = gradient.defined(),
       .QUADS = items / 4,
       .BATCH = batch,
       .SHUFFLED = device.features.full_subgroups ? device.subgroup_size : 1});
  kernel.full_subgroups = device.features.full_subgroups;
  launch.dispatch(kernel,
                  {launch.dense(runtime::read(inputs[0])), launch.dense(runtime::read(inputs[1])),
                   launch.dense(runtime::write(result)), u32(rows), u32(width), lanes},
                  ceil_div(rows, threads / lanes));
  launch.finish();
  return result;
}

// Along any dimension, by way of a copy in which that is the last.
Tensor along(int64_t dim, bool logarithm, const Tensor& values, const Tensor& gradient,
             at::ScalarType type) {
  decline_if(!values.is_floating_point() || !is_float_type(type));
  dim = c10::maybe_wrap_dim(dim, values.dim());
  if (dim + 1 >= values.dim()) return of_rows(logarithm, values, gradient, type);
  const Tensor moved = gradient.defined() ? gradient.transpose(dim, -1) : gradient;
  return of_rows(logarithm, values.transpose(dim, -1), moved, type).transpose(dim, -1).contiguous();
}

template <bool kLogarithm>
Tensor softmax(const Tensor& self, int64_t dim, bool to_float) {
  return along(dim, kLogarithm, self, {}, to_float ? at::kFloat : self.scalar_type());
}

template <bool kLogarithm>
Tensor softmax_backward(const Tensor& gradient, const Tensor& result, int64_t dim,
                        at::ScalarType input_type) {
  decline_if(gradient.sizes() != result.sizes() || gradient.dtype() != result.dtype());
  return along(dim, kLogarithm, result, gradient, input_type);
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("_softmax", &softmax<false>);
  m.derive("_softmax", {"_softmax.out"});
  m.add("_log_softmax", &softmax<true>);
  m.derive("_log_softmax", {"_log_softmax.out"});
  m.add("_softmax_backward_data", &softmax_backward<false>);
  m.add("_log_softmax_backward_data", &softmax_backward<true>);
}

}  // namespace gpuops::ops
