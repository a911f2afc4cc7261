#include "ops/registration.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "ops/checks.h"

namespace gpuops::ops {
namespace {

using c10::DispatchKey;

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

std::string_view short_name(const c10::OperatorHandle& op) {
  if (op.schema().name().ends_with("_cross_entropy_single_pass")) return "fused_cross_entropy_";
  return std::string_view(op.schema().name()).substr(std::string_view("gpuops::").size());
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

void check_unflagged(std::string_view op, std::string_view name, const Tensor& tensor) {
  TORCH_CHECK(!tensor._is_zerotensor(), op, ": expected ", name,
              " to have memory that can be written, got a zero tensor; clone it first");
  TORCH_CHECK(!tensor.is_neg() && !tensor.is_conj(), op, ": expected ", name,
              " to have memory that can be written, got a ",
              tensor.is_neg() ? "negated" : "conjugated", " view; clone it first");
}

void refuse_not_dense_boxed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for_tensor_arguments(op, *stack, [&](const c10::Argument& argument, const Tensor& tensor) {
    if (tensor.defined()) check_dense(short_name(op), argument.name(), tensor);
  });
  TORCH_INTERNAL_ASSERT(false, "only a tensor that is not dense leads here");
}

// torch's own fallback takes an op's first result for the tensor that it wrote, and copies it.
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
    TORCH_CHECK(!wants_grad(short_name(op), tensor), short_name(op), " is not differentiable, but ",
                argument.name(),
                " requires grad; call it under torch.no_grad(), or detach the tensor");
  });
  const at::AutoDispatchBelowAutograd below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace

void call_with_defaults(const c10::OperatorHandle& op, torch::jit::Stack leading) {
  op.schema().checkAndNormalizeInputs(leading);
  op.callBoxed(leading);
}

const c10::IValue& Arguments::operator[](std::string_view name) const {
  static const c10::IValue none;
  const auto* found = std::ranges::find(list, name, &List::value_type::first);
  return found == list.end() ? none : found->second;
}

std::vector<Tensor> Arguments::pass_to(const c10::OperatorHandle& op, const List& more) && {
  list.append(more);
  torch::jit::Stack stack;
  for (const c10::Argument& argument : op.schema().arguments())
    stack.push_back((*this)[argument.name()]);
  op.callBoxed(stack);
  return c10::fmap(stack, [](const c10::IValue& result) { return result.toTensor(); });
}

Arguments pop_arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  Arguments arguments;
  for (auto named = op.schema().arguments().rbegin(); named != op.schema().arguments().rend();
       ++named) {
    arguments.list.emplace_back(named->name(), torch::jit::pop(stack));
  }
  return arguments;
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
        DispatchKey::NestedTensorPrivateUse1, DispatchKey::QuantizedCPU, DispatchKey::QuantizedCUDA,
        DispatchKey::MkldnnCPU}) {
    library.impl(name, key, torch::CppFunction::makeFromBoxedFunction<&refuse_not_dense_boxed>());
  }
}

torch::CppFunction refuse_grad() {
  return torch::CppFunction::makeFromBoxedFunction<&refuse_grad_boxed>();
}

}  // namespace gpuops::ops
