#include "ops/common.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>

namespace gpuops::ops {
namespace {

template <class Visit>
void for_tensor_arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                          const Visit& visit) {
  const auto& arguments = op.schema().arguments();
  const auto values = torch::jit::last(stack, arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (values[i].isTensor()) visit(arguments[i], values[i].toTensor());
    if (!values[i].isTensorList()) continue;
    for (const c10::IValue& item : values[i].toListRef()) visit(arguments[i], item.toTensor());
  }
}

std::string short_name(const c10::OperatorHandle& op) {
  return op.schema().name().substr(std::string_view("gpuops::").size());
}

// Inductor hands a mutating custom op a view at offset 0 when the offset is an expression in
// dynamic sizes, as that of `caches[1]` is (torch 2.11 to 2.13 at least). So those sizes are made
// constants. A lone symbol is a graph input's own offset, which Inductor gets right.
void specialize_view_offset(const Tensor& tensor) {
  const c10::SymInt offset = tensor.sym_storage_offset();
  if (!offset.is_symbolic() || !tensor.is_view()) return;
  if (offset.toSymNode()->str().find_first_of("*+-(") == std::string::npos) return;
  for (const c10::SymInt& size : tensor._base().sym_sizes()) size.guard_int(__FILE__, __LINE__);
  offset.guard_int(__FILE__, __LINE__);
}

void bump_versions_boxed(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  // cached_attention only reads its caches unless it is given a key.
  const auto key = op.schema().argumentIndexWithName("key");
  const bool writes =
      !key || !torch::jit::last(*stack, op.schema().arguments().size())[*key].isNone();
  c10::SmallVector<Tensor, 2> written;
  for_tensor_arguments(op, *stack, [&](const c10::Argument& argument, const Tensor& tensor) {
    if (argument.alias_info() == nullptr || !argument.alias_info()->isWrite()) return;
    specialize_view_offset(tensor);
    if (!writes) return;
    TORCH_CHECK(!tensor.is_inference() || c10::InferenceMode::is_enabled(), short_name(op), ": ",
                argument.name(), " was made under inference_mode and cannot be changed outside it");
    written.push_back(tensor);
  });
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  for (const Tensor& tensor : written) tensor.unsafeGetTensorImpl()->bump_version();
}

void refuse_grad_boxed(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  for_tensor_arguments(op, *stack, [&](const c10::Argument& argument, const Tensor& tensor) {
    TORCH_CHECK(!c10::GradMode::is_enabled() || !tensor.requires_grad(), short_name(op),
                " is not differentiable, but ", argument.name(),
                " requires grad; call it under torch.no_grad(), or detach the tensor");
  });
  const at::AutoDispatchBelowAutograd below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace

Checker::Checker(const char* op, const char* first_name, const Tensor& first)
    : op_(op), first_name_(first_name), device_(first.device()) {
  tensor(first_name, first);
}

void Checker::tensor(const char* name, const Tensor& tensor) const {
  TORCH_CHECK(!tensor.is_nested(), op_, ": expected ", name, " to be dense, got a nested tensor");
  TORCH_CHECK(tensor.layout() == at::kStrided, op_, ": expected ", name, " to be dense, got a ",
              tensor.layout(), " tensor");
  TORCH_CHECK(tensor.device() == device_, op_, ": expected ", name, " on ", device_, " like ",
              first_name_, ", got ", tensor.device());
}

void Checker::floating(const char* name, const Tensor& tensor) const {
  this->tensor(name, tensor);
  TORCH_CHECK(is_float_type(tensor.scalar_type()), op_, ": expected ", name,
              " to be float32, float16 or bfloat16, got ", dtype_name(tensor.scalar_type()));
}

void Checker::index(const char* name, const Tensor& tensor) const {
  this->tensor(name, tensor);
  TORCH_CHECK(tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt, op_,
              ": expected ", name, " to be int64 or int32, got ", dtype_name(tensor.scalar_type()));
}

void Checker::dtype(const char* name, const Tensor& tensor, at::ScalarType expected) const {
  this->tensor(name, tensor);
  TORCH_CHECK(tensor.scalar_type() == expected, op_, ": expected ", name, " to be ",
              dtype_name(expected), ", got ", dtype_name(tensor.scalar_type()));
}

void Checker::shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected) const {
  const bool same = std::ranges::equal(
      tensor.sym_sizes(), expected, [](const c10::SymInt& actual, const c10::SymInt& wanted) {
        return actual.sym_eq(wanted).expect_true(__FILE__, __LINE__);
      });
  TORCH_CHECK(same, op_, ": expected ", name, " to have shape ", expected, ", got ",
              tensor.sym_sizes());
}

void Checker::dimension(const char* what, int64_t size) const {
  TORCH_CHECK(size <= kMaxDimension, op_, ": expected at most ", kMaxDimension, " ", what, ", got ",
              size);
}

void Checker::writable(const char* name, const Tensor& tensor) const {
  TORCH_CHECK(!bridge::overlaps_itself(bridge::read(tensor)), op_, ": expected each element of ",
              name, " to have its own memory, got one that overlaps itself (shape ", tensor.sizes(),
              ", strides ", tensor.strides(), "); clone it first");
}

void Checker::disjoint(const char* name, const Tensor& written, const char* other_name,
                       const Tensor& other) const {
  TORCH_CHECK(!bridge::overlap(bridge::read(written), bridge::read(other)), op_, ": expected ",
              other_name, " not to overlap ", name, " in memory; clone it first");
}

std::string dtype_name(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

bool is_float_type(at::ScalarType type) {
  return type == at::kFloat || type == at::kHalf || type == at::kBFloat16;
}

uint32_t float_type(const Tensor& tensor) {
  if (!tensor.defined()) return 3;
  if (tensor.scalar_type() == at::kFloat) return 0;
  return tensor.scalar_type() == at::kHalf ? 1 : 2;
}

uint32_t workgroup_size(const bridge::DeviceInfo& device, int64_t wanted, int64_t most) {
  const uint32_t covering = std::bit_ceil(u32(std::min(wanted, most)));
  return std::min(std::max(covering, device.subgroup_size), std::bit_floor(device.max_threads));
}

torch::CppFunction bump_versions() {
  return torch::CppFunction::makeFromBoxedFunction<&bump_versions_boxed>();
}

torch::CppFunction refuse_grad() {
  return torch::CppFunction::makeFromBoxedFunction<&refuse_grad_boxed>();
}

}  // namespace gpuops::ops
