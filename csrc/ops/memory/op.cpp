#include "ops/memory/op.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <numeric>

#include "interop/resident.h"
#include "ops/autograd.h"
#include "ops/checks.h"
#include "ops/registration.h"
#include "runtime/devices.h"

namespace gpuops::ops {
namespace {

// Reading less than this from video memory beats a submission.
constexpr int64_t kLargestDirectRead = 256;

bool reads_slowly(const Tensor& tensor) {
  return tensor.is_cpu() && std::cmp_greater(tensor.nbytes(), kLargestDirectRead) &&
         interop::is_resident(tensor) && !runtime::device_info(c10::kCPU).reads_resident_quickly;
}

// The dimensions from the largest stride to the smallest, so that a copy can keep them in order.
std::vector<int64_t> memory_order(const Tensor& tensor) {
  std::vector<int64_t> order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  const auto strides = at::infer_dense_strides(tensor.sizes(), tensor.strides());
  std::ranges::sort(order, std::greater(), [&](int64_t d) { return strides[d]; });
  return order;
}

// Both tensors are on the CPU.
void copy_on_device(const Tensor& to, const Tensor& from) {
  const std::vector<int64_t> order = memory_order(to);
  const runtime::View target = runtime::write(to.permute(order), runtime::Layout::Strided);
  const runtime::View source = runtime::read(from.permute(order), runtime::Layout::Strided);
  runtime::Launch launch(to.device());
  launch.for_chunks(to.numel(), {target, source},
                    [&](runtime::Chunk chunk) {
                      const auto targets = runtime::boxes(target, target.dim(), chunk);
                      const auto sources = runtime::boxes(source, source.dim(), chunk);
                      for (size_t i = 0; i < targets.size(); ++i) {
                        launch.copy(launch.strided(targets[i]), launch.strided(sources[i]),
                                    targets[i].sizes, target.item_size);
                      }
                    },
                    {.max_rows = INT64_MAX / 2});
  launch.finish();
}

Tensor copied(const Tensor& to, const Tensor& from) {
  if (reads_slowly(from)) {
    copy_on_device(to, from);
  } else {
    to.copy_(from);
  }
  return to;
}

Tensor resident(const Tensor& tensor) {
  const Checker check("resident", "tensor", tensor);
  // Strides as clone() would choose them.
  const Tensor model = at::empty_like(tensor, tensor.options().device(at::kMeta));
  const Tensor result = interop::empty_resident({tensor.numel()}, tensor.options());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides());
  return copied(result, tensor);
}

Tensor to_host(const Tensor& tensor) {
  const Checker check("to_host", "tensor", tensor);
  return copied(at::empty_like(tensor, tensor.options().device(at::kCPU)), tensor);
}

Tensor like_input(const Tensor& tensor) {
  return at::empty_like(tensor);
}

Tensor call_resident(const Tensor& tensor) {
  static const auto op = find_op<Tensor(const Tensor&)>("gpuops::resident");
  return op.call(tensor);
}

Tensor call_to_host(const Tensor& tensor) {
  static const auto op = find_op<Tensor(const Tensor&)>("gpuops::to_host");
  return op.call(tensor);
}

template <Tensor (*Move)(const Tensor&)>
struct Moved : torch::autograd::Function<Moved<Move>> {
  static Tensor forward(AutogradContext* /*context*/, const Tensor& tensor) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return Move(tensor);
  }

  // torch's own backward functions come next, and they read the gradient with the CPU.
  static variable_list backward(AutogradContext* /*context*/, variable_list grads) {
    const bool real = !grads[0].key_set().has(c10::DispatchKey::Python);
    return {real && reads_slowly(grads[0]) ? call_to_host(grads[0]) : grads[0]};
  }
};

template <Tensor (*Move)(const Tensor&)>
Tensor differentiable(const Tensor& tensor) {
  // Autograd would stumble on a nested tensor before the op could refuse it.
  const Checker check(Move == call_resident ? "resident" : "to_host", "tensor", tensor);
  if (needs_grad(check.op(), tensor)) return Moved<Move>::apply(tensor);
  const at::AutoDispatchBelowADInplaceOrView below;
  return Move(tensor);
}

}  // namespace

Tensor readable(const Tensor& tensor) {
  return tensor.defined() && reads_slowly(tensor) ? to_host(materialized(tensor)) : tensor;
}

void copy_for_kernels(const Tensor& to, const Tensor& from) {
  if (runtime::device_info(c10::kCPU).reads_resident_quickly) {
    to.copy_(from);
  } else {
    copy_on_device(to, from);
  }
}

std::vector<int64_t> read_indices(const Tensor& indices) {
  Tensor host = readable(indices).cpu().contiguous();
  // A mapped file's tensor may start at any byte.
  if (reinterpret_cast<uintptr_t>(host.const_data_ptr()) % host.itemsize() != 0)
    host = host.clone();
  if (host.scalar_type() == at::kByte) {
    return {host.const_data_ptr<uint8_t>(), host.const_data_ptr<uint8_t>() + host.numel()};
  }
  if (host.scalar_type() == at::kInt) {
    return {host.const_data_ptr<int32_t>(), host.const_data_ptr<int32_t>() + host.numel()};
  }
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def("resident(Tensor tensor) -> Tensor");
  m.def("to_host(Tensor tensor) -> Tensor");
  m.def("is_resident(Tensor tensor) -> bool", &interop::is_resident);
  // torch's fallback would ask about a copy.
  m.impl("is_resident", c10::DispatchKey::Negative, &interop::is_resident);
  m.impl("is_resident", c10::DispatchKey::Conjugate, &interop::is_resident);
  m.def("_resident_cuda_bytes(int bytes, int device) -> Tensor");
  m.def("_submit_nothing(Tensor like) -> ()",
        [](const Tensor& like) { runtime::Launch(like.device()).submit_nothing(); });

  m.impl("resident", c10::kCPU, &resident);
  m.impl("resident", c10::kCUDA, &resident);
  m.impl("resident", c10::kMeta, &like_input);
  m.impl("resident", c10::DispatchKey::Autograd, &differentiable<call_resident>);
  // The Python wrapper sends CUDA tensors to Tensor.cpu().
  m.impl("to_host", c10::kCPU, &to_host);
  m.impl("to_host", c10::kMeta, &like_input);
  m.impl("to_host", c10::DispatchKey::Autograd, &differentiable<call_to_host>);
  screen_arguments(m, "resident");
  screen_arguments(m, "to_host");
}

}  // namespace gpuops::ops
