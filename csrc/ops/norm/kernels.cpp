// Records the kernels that normalize rows.
#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/checks.h"
#include "ops/norm/op.h"

namespace gpuops::ops::norm {
namespace {

// Kernels take whole, aligned vectors of contiguous tensors.
Tensor aligned(const Tensor& tensor) {
  const bool ready =
      !tensor.defined() ||
      (tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0);
  return ready ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

Problem prepared(Problem problem) {
  device::decline_if(problem.length > kMaxDimension ||
                     problem.values.numel() / problem.length > kMaxDimension);
  for (Tensor* tensor : {&problem.values, &problem.gradient, &problem.weight, &problem.bias,
                         &problem.means, &problem.scales}) {
    *tensor = aligned(*tensor);
  }
  return problem;
}

shader::Parameters bind(runtime::Launch& launch, const Problem& problem, const Tensor& result) {
  return {.values = launch.dense(runtime::read(problem.values)),
          .gradient = launch.dense(runtime::read(problem.gradient)),
          .result = launch.dense(runtime::write(result)),
          .weight = launch.dense(runtime::read(problem.weight)),
          .bias = launch.dense(runtime::read(problem.bias)),
          .means = launch.dense(runtime::read(problem.means)),
          .scales = launch.dense(runtime::read(problem.scales)),
          .rows = u32(problem.values.numel() / problem.length),
          .width = u32(problem.length),
          .epsilon = static_cast<float>(problem.epsilon)};
}

}  // namespace

Tensor normalize_rows(const Problem& given, at::ScalarType type) {
  Tensor result = at::empty(given.values.sizes(), given.values.options().dtype(type));
  if (result.numel() == 0) return result;
  const Problem problem = prepared(given);
  const int64_t items = type == at::kFloat || problem.values.dtype() == at::kFloat ? 4 : 8;
  const int64_t vectors = ceil_div(problem.length, items);

  runtime::Launch launch(result.device());
  const DeviceInfo& device = launch.device();
  // Lavapipe ends a thread's loops after 65,535 steps in all.
  const uint32_t threads = workgroup_size(device, tuned("norm.threads", 256));
  device::decline_if(device.tuning.short_loops && vectors > int64_t{16384} * threads);
  shader::Parameters parameters = bind(launch, problem, result);
  // A thread keeps this many vectors in its registers.
  const int64_t batch = tuned("norm.batch", device.tuning.few_registers ? 1 : 4);
  const int64_t each = device.tuning.few_cores ? 64 : parameters.rows < 1024 ? 1 : batch;
  parameters.lanes = std::bit_ceil(u32(std::min<int64_t>(
      std::max(ceil_div(vectors, each), std::min<int64_t>(vectors, 8)), threads)));
  // A norm's width belongs to the model, but a softmax's may change with every call.
  const bool whole = problem.op >= shader::LAYER_NORM && problem.length % items == 0;
  auto kernel = shader::normalize_rows(
      {.THREADS = threads,
       .TYPE = float_type(result),
       .OP = problem.op,
       .INPUT = float_type(problem.values),
       .BACKWARD = problem.gradient.defined(),
       .WEIGHT = float_type(problem.weight),
       .BIAS = float_type(problem.bias),
       .WHOLE_VECTORS = whole,
       .QUADS = items / 4,
       .BATCH = batch,
       .SHUFFLED = device.features.full_subgroups ? device.subgroup_size : 1});
  kernel.full_subgroups = device.features.full_subgroups;
  launch.dispatch(kernel, parameters, ceil_div(parameters.rows, threads / parameters.lanes));
  launch.finish();
  return result;
}

Tensor weight_gradients(const Problem& given) {
  const int64_t rows = given.length == 0 ? 0 : given.values.numel() / given.length;
  // Enough threads to fill a GPU, with sums short enough to stay accurate.
  const int64_t span = std::clamp<int64_t>(round_up(given.values.numel() >> 18, 4), 16, 1024);
  const int64_t parts = ceil_div(rows, span);
  const Tensor partial =
      at::empty({parts, 2, given.length}, given.values.options().dtype(at::kFloat));
  if (parts > 0) {
    const Problem problem = prepared(given);
    runtime::Launch launch(partial.device());
    const uint32_t threads = workgroup_size(launch.device(), 128);
    shader::Parameters parameters = bind(launch, problem, partial);
    parameters.lanes = u32(span);
    launch.dispatch(
        shader::norm_weight_gradients(
            {.THREADS = threads, .OP = problem.op, .INPUT = float_type(problem.values)}),
        parameters, parts * ceil_div(problem.length, threads));
    launch.finish();
  }
  return partial.sum(0);
}

}  // namespace gpuops::ops::norm
