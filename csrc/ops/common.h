// What the ops share: argument checks, kernel constants and dispatcher plumbing.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "bridge/launch.h"

namespace gpuops::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Kernels index a row's elements, and the rows' small side arrays, with 32 bits.
constexpr int64_t kMaxDimension = (int64_t{1} << 31) - (int64_t{1} << 16);

// Words each error as "op: expected argument to ..., got ...". Works on symbolic shapes.
class Checker {
 public:
  // `first` decides the device that the other tensors must be on.
  Checker(const char* op, const char* first_name, const Tensor& first);

  void tensor(const char* name, const Tensor& tensor) const;
  void floating(const char* name, const Tensor& tensor) const;
  void index(const char* name, const Tensor& tensor) const;
  void dtype(const char* name, const Tensor& tensor, at::ScalarType expected) const;
  void shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected) const;
  // These need real tensors.
  void dimension(const char* what, int64_t size) const;
  void writable(const char* name, const Tensor& tensor) const;
  void disjoint(const char* name, const Tensor& written, const char* other_name,
                const Tensor& other) const;

  const char* op() const { return op_; }

 private:
  const char* op_;
  const char* first_name_;
  c10::Device device_;
};

std::string dtype_name(at::ScalarType type);
bool is_float_type(at::ScalarType type);

// The tensor with its values in memory: negated, conjugated and zero tensors keep them in a flag.
// It may be undefined.
Tensor materialized(const Tensor& tensor);

// The TYPE constant of shaders/common/floats.glsl; ABSENT for an undefined tensor.
uint32_t float_type(const Tensor& tensor);

inline uint32_t u32(int64_t value) {
  return static_cast<uint32_t>(value);
}

inline Tensor or_undefined(const OptionalTensor& tensor) {
  return tensor.value_or(Tensor());
}

inline OptionalTensor or_none(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// A power of two that covers `wanted` threads, between one subgroup and `most`.
uint32_t workgroup_size(const bridge::DeviceInfo& device, int64_t wanted, int64_t most);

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
