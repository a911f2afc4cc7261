#include "ops/common.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>

#include "bridge/resident.h"
#include "bridge/storage.h"

namespace gpuops::ops {
namespace {

using c10::DispatchKey;

// No real tensor is this large, and an op on an expanded one would run for days.
constexpr int64_t kMaxElements = int64_t{1} << 40;

// Of the tensors that keep part of their value in a flag.
constexpr std::array kFlagKeys{DispatchKey::ZeroTensor, DispatchKey::Negative,
                               DispatchKey::Conjugate};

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
  if (op.schema().name() == "gpuops::_cross_entropy_single_pass") return "fused_cross_entropy_";
  return op.schema().name().substr(std::string_view("gpuops::").size());
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

void check_dense(std::string_view op, std::string_view name, const Tensor& tensor) {
  TORCH_CHECK(!tensor.is_nested(), op, ": expected ", name, " to be dense, got a nested tensor");
  TORCH_CHECK(tensor.layout() == at::kStrided, op, ": expected ", name, " to be dense, got a ",
              tensor.layout(), " tensor");
  TORCH_CHECK(!tensor.is_quantized(), op, ": expected ", name,
              " to be an ordinary tensor, got one of torch's quantized type ",
              dtype_name(tensor.scalar_type()));
}

void check_unflagged(std::string_view op, std::string_view name, const Tensor& tensor) {
  TORCH_CHECK(!tensor._is_zerotensor(), op, ": expected ", name,
              " to have memory that can be written, got a zero tensor; clone it first");
  TORCH_CHECK(!tensor.is_neg() && !tensor.is_conj(), op, ": expected ", name,
              " to have memory that can be written, got a ",
              tensor.is_neg() ? "negated" : "conjugated", " view; clone it first");
}

// Not a tracer's stand-in, a subclass or a zero tensor.
bool has_real_memory(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kStandIns(
      {DispatchKey::Python, DispatchKey::Functionalize, DispatchKey::FuncTorchGradWrapper,
       DispatchKey::FuncTorchBatched, DispatchKey::Batched, DispatchKey::ZeroTensor});
  return (tensor.is_cpu() || tensor.is_cuda()) && (tensor.key_set() & kStandIns).empty();
}

void refuse_not_dense_boxed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for_tensor_arguments(op, *stack, [&](const c10::Argument& argument, const Tensor& tensor) {
    if (tensor.defined()) check_dense(short_name(op), argument.name(), tensor);
  });
  TORCH_INTERNAL_ASSERT(false, "only a tensor that is not dense leads here");
}

// torch's own fallback takes an op's first result for the tensor that it wrote, and copies it
// there.
void materialize_boxed(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  for_tensor_arguments(op, *stack, [&](const c10::Argument& argument, const Tensor& tensor) {
    if (is_written(argument)) check_unflagged(short_name(op), argument.name(), tensor);
  });
  for (size_t i = stack->size() - op.schema().arguments().size(); i < stack->size(); ++i) {
    c10::IValue& value = (*stack)[i];
    if (value.isTensor()) value = materialized(value.toTensor());
    if (!value.isTensorList()) continue;
    std::vector<Tensor> tensors = value.toTensorVector();
    std::ranges::transform(tensors, tensors.begin(), materialized);
    value = tensors;
  }
  for (const DispatchKey key : kFlagKeys) keys = keys.remove(key);
  op.redispatchBoxed(keys, stack);
}

// A check raises a plain torch error before anything is written. The rest can strike midway.
bool may_have_written(const std::exception& error) {
  return dynamic_cast<const c10::Error*>(&error) == nullptr ||
         dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr;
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
    if (!is_written(argument)) return;
    if (tensor.is_nested() || tensor.layout() != at::kStrided) {
      check_dense(short_name(op), argument.name(), tensor);
    }
    specialize_view_offset(tensor);
    if (!writes) return;
    TORCH_CHECK(!tensor.is_inference() || c10::InferenceMode::is_enabled(), short_name(op), ": ",
                argument.name(), " was made under inference_mode and cannot be changed outside it");
    written.push_back(tensor);
  });
  const auto bump = [&] {
    for (const Tensor& tensor : written) tensor.unsafeGetTensorImpl()->bump_version();
  };
  try {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  } catch (const std::exception& error) {
    if (may_have_written(error)) bump();
    throw;
  }
  bump();
}

void refuse_grad_boxed(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  for_tensor_arguments(op, *stack, [&](const c10::Argument& argument, const Tensor& tensor) {
    TORCH_CHECK(!tensor._fw_grad(0).defined(), short_name(op),
                " does not support forward-mode differentiation");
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
  check_dense(op_, name, tensor);
  TORCH_CHECK(tensor.device() == device_, op_, ": expected ", name, " on ", device_, " like ",
              first_name_, ", got ", tensor.device());
  if (!has_real_memory(tensor)) return;
  TORCH_CHECK(tensor.numel() <= kMaxElements, op_, ": expected ", name,
              " to have at most 2^40 elements, got shape ", tensor.sizes(),
              ", which no device could allocate");
  TORCH_CHECK(bridge::lies_within_storage(tensor), op_, ": expected ", name,
              " to lie within its storage, got shape ", tensor.sizes(), " over ",
              tensor.storage().nbytes(), " bytes; was the storage freed or resized?");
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
  // Only memory that NumPy or a file lends pays for the question.
  TORCH_CHECK(!tensor.is_cpu() || bridge::owns_its_memory(tensor) || bridge::is_resident(tensor) ||
                  !bridge::is_write_protected(tensor),
              op_, ": expected ", name, " to be writable, got read-only memory; clone it first");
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

Tensor materialized(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (tensor._is_zerotensor()) return at::zeros_symint(tensor.sym_sizes(), tensor.options());
  return tensor.is_neg() || tensor.is_conj() ? tensor.clone() : tensor;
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

void screen_arguments(torch::Library& library, const char* name) {
  for (const DispatchKey key : kFlagKeys) {
    library.impl(name, key, torch::CppFunction::makeFromBoxedFunction<&materialize_boxed>());
  }
  for (const DispatchKey key :
       {DispatchKey::SparseCPU, DispatchKey::SparseCUDA, DispatchKey::SparseCsrCPU,
        DispatchKey::SparseCsrCUDA, DispatchKey::NestedTensorCPU, DispatchKey::NestedTensorCUDA,
        DispatchKey::QuantizedCPU, DispatchKey::QuantizedCUDA, DispatchKey::MkldnnCPU}) {
    library.impl(name, key, torch::CppFunction::makeFromBoxedFunction<&refuse_not_dense_boxed>());
  }
}

torch::CppFunction refuse_grad() {
  return torch::CppFunction::makeFromBoxedFunction<&refuse_grad_boxed>();
}

}  // namespace gpuops::ops
