// Registering ops with torch's dispatcher, and calling them through it.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/common.h"

namespace gpuops::ops {

// Ops call each other through the dispatcher, so that tracing sees it.
inline c10::OperatorHandle find_op(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
}

template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name, const char* overload = "") {
  return find_op(name, overload).typed<Signature>();
}

// The schema's other arguments, such as one that a newer torch has added, get their defaults.
void call_with_defaults(const c10::OperatorHandle& op, torch::jit::Stack leading);

template <class... Parts>
c10::FunctionSchema schema(const Parts&... parts) {
  return torch::schema(c10::str(parts...).c_str());
}

// A call's arguments under their names in the schema, for ops that share many options.
struct Arguments {
  using List = c10::SmallVector<std::pair<std::string_view, c10::IValue>, 20>;
  List list;

  // None if the schema has no such argument.
  const c10::IValue& operator[](std::string_view name) const;
  template <class T>
  T get(std::string_view name, const T& otherwise) const {
    return (*this)[name].isNone() ? otherwise : (*this)[name].to<T>();
  }
  // Calls `op` with those of these and of `more` that it takes.
  std::vector<Tensor> pass_to(const c10::OperatorHandle& op, const List& more = {}) &&;
};

// Takes a call's arguments off the stack.
Arguments pop_arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack);

template <auto* Function>
void call_by_name(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<Tensor> results = Function(pop_arguments(op, *stack));
  stack->insert(stack->end(), results.begin(), results.begin() + std::ssize(op.schema().returns()));
}

// `Function` takes the schema's parameters, or `Arguments`. In that case it returns a vector of
// tensors, of which the op gives as many as its schema has.
template <auto* Function>
torch::CppFunction kernel_of() {
  if constexpr (std::is_invocable_v<decltype(Function), Arguments>) {
    return torch::CppFunction::makeFromBoxedFunction<&call_by_name<Function>>();
  } else {
    return torch::CppFunction(Function);
  }
}

// The ADInplaceOrView kernel of a mutating op: `Tensor(a!)` alone does not bump the version.
torch::CppFunction bump_versions();
// The Autograd kernel of an op that has no derivative and must not drop one silently.
torch::CppFunction refuse_grad();

// Makes an op refuse by name the tensors that are not dense, or that it cannot write, and
// materialize the flagged ones that it reads.
void screen_arguments(torch::Library& library, const char* name);

// Registers an op that has no derivative of its own, for both torch devices and for tracing.
template <auto* Kernel, auto* Meta>
void implement(torch::Library& library, const char* name,
               torch::CppFunction autograd = refuse_grad()) {
  library.impl(name, c10::kCPU, kernel_of<Kernel>());
  library.impl(name, c10::kCUDA, kernel_of<Kernel>());
  library.impl(name, c10::kMeta, kernel_of<Meta>());
  library.impl(name, c10::DispatchKey::Autograd, std::move(autograd));
  screen_arguments(library, name);
}

}  // namespace gpuops::ops
