// Registering ops with torch's dispatcher, and calling them through it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/common.h"

namespace gpuops::ops {

// Calls one of our ops through the dispatcher, so that tracing sees it.
template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<Signature>();
}

// The ADInplaceOrView kernel of a mutating op: `Tensor(a!)` alone does not bump the version.
torch::CppFunction bump_versions();
// The Autograd kernel of an op that has no derivative and must not drop one silently.
torch::CppFunction refuse_grad();

// Makes an op refuse by name the tensors that are not dense, or that it cannot write, and
// materialize the flagged ones that it reads.
void screen_arguments(torch::Library& library, const char* name);

// Registers an op that has no derivative of its own, for both torch devices and for tracing.
template <class Function>
void implement(torch::Library& library, const char* name, Function* kernel, Function* meta,
               torch::CppFunction autograd = refuse_grad()) {
  library.impl(name, c10::kCPU, kernel);
  library.impl(name, c10::kCUDA, kernel);
  library.impl(name, c10::kMeta, meta);
  library.impl(name, c10::DispatchKey::Autograd, std::move(autograd));
  screen_arguments(library, name);
}

}  // namespace gpuops::ops
