// Autocast on the device, with the lists of ops that torch keeps for CUDA.
#include <ATen/autocast_mode.h>

#include "device/device.h"
#include "device/registration.h"

namespace gpuops::device {
namespace {

using at::autocast::CastPolicy;
using torch::jit::Stack;

constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastPrivateUse1;

void cast(c10::IValue& value, at::ScalarType type) {
  if (value.isTensor()) value = at::autocast::cached_cast(type, value.toTensor(), kType);
  if (value.isTensorList())
    value = at::autocast::cached_cast(type, at::TensorList(value.toTensorVector()), kType);
}

template <CastPolicy Policy>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kKey);
  const std::span values(stack->end() - std::ssize(op.schema().arguments()), stack->end());
  if (Policy == CastPolicy::fp32_set_opt_dtype) {
    c10::IValue& dtype = values[op.schema().argumentIndexWithName("dtype").value_or(0)];
    if (dtype.isNone() && at::autocast::is_eligible(values[0].toTensor(), kType))
      dtype = at::kFloat;
  } else {
    at::ScalarType type =
        Policy == CastPolicy::fp32 ? at::kFloat : at::autocast::get_autocast_dtype(kType);
    for (const c10::IValue& value : values) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (Policy == CastPolicy::promote) type = at::autocast::prioritize(type, tensor, kType);
      });
    }
    for (c10::IValue& value : values) cast(value, type);
  }
  op.callBoxed(stack);
}

}  // namespace

DEVICE_KERNELS(m) {
  m.library_for(kKey, "_").fallback(torch::CppFunction::makeFallthrough());
  // torch's lists give an op as "name" or "name, overload".
  const auto add = [&]<CastPolicy Policy>(std::initializer_list<std::string> names) {
    for (std::string name : names) {
      if (const size_t comma = name.find(", "); comma != std::string::npos)
        name.replace(comma, 2, ".");
      m.library_for(kKey).impl(name.c_str(),
                               torch::CppFunction::makeFromBoxedFunction<&autocast<Policy>>());
    }
  };
#define GPUOPS_NAME(...) #__VA_ARGS__,
  add.operator()<CastPolicy::lower_precision_fp>({AT_FORALL_LOWER_PRECISION_FP(GPUOPS_NAME)});
  add.operator()<CastPolicy::fp32>({AT_FORALL_FP32(GPUOPS_NAME)});
  add.operator()<CastPolicy::fp32_set_opt_dtype>({AT_FORALL_FP32_SET_OPT_DTYPE(GPUOPS_NAME)});
  add.operator()<CastPolicy::promote>({AT_FORALL_PROMOTE(GPUOPS_NAME)});
#undef GPUOPS_NAME
  add.operator()<CastPolicy::fp32>({"norm.Scalar", "norm.ScalarOpt_dim", "binary_cross_entropy"});
}

}  // namespace gpuops::device
