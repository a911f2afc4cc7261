#include "ops/checks.h"

#include <algorithm>

#include "interop/resident.h"
#include "runtime/storage.h"
#include "vulkan/platform.h"

namespace gpuops::ops {
namespace {

using c10::DispatchKey;

// No real tensor is this large, and an op on an expanded one would run for days.

// Not a tracer's stand-in, a subclass or a zero tensor.
bool has_real_memory(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kStandIns(
      {DispatchKey::Python, DispatchKey::Functionalize, DispatchKey::FuncTorchGradWrapper,
       DispatchKey::FuncTorchBatched, DispatchKey::Batched, DispatchKey::ZeroTensor});
  return !tensor.is_meta() && (tensor.key_set() & kStandIns).empty();
}

}  // namespace

bool wants_grad(std::string_view op, const Tensor& tensor) {
  TORCH_CHECK(!tensor._fw_grad(0).defined(), op,
              " does not support forward-mode differentiation; use torch's own ops for that");
  return c10::GradMode::is_enabled() && tensor.requires_grad();
}

void check_dense(std::string_view op, std::string_view name, const Tensor& tensor) {
  TORCH_CHECK(!tensor.is_nested(), op, ": expected ", name,
              " to be dense, got a nested tensor; call to_padded_tensor first");
  TORCH_CHECK(tensor.layout() == at::kStrided, op, ": expected ", name, " to be dense, got a ",
              tensor.layout(), " tensor; call to_dense first");
  TORCH_CHECK(!tensor.is_quantized(), op, ": expected ", name,
              " to be an ordinary tensor, got one of torch's quantized type ",
              dtype_name(tensor.scalar_type()), "; call dequantize first");
}

Checker::Checker(const char* op, const char* first_name, const Tensor& first)
    : op_(op), first_name_(first_name), device_(first.device()) {
  tensor(first_name, first);
}

void Checker::tensor(const char* name, const Tensor& tensor) const {
  check_dense(op_, name, tensor);
  TORCH_CHECK(tensor.device() == device_, op_, ": expected ", name, " on ", device_, " like ",
              first_name_, ", got ", tensor.device());
  if (!has_real_memory(tensor)) return;
  TORCH_CHECK(tensor.numel() <= runtime::kMaxElements, op_, ": expected ", name,
              " to have at most 2^40 elements, got shape ", tensor.sizes(),
              ", which no device could allocate");
  TORCH_CHECK(runtime::lies_within_storage(tensor), op_, ": expected ", name,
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
  TORCH_CHECK(!runtime::overlaps_itself(runtime::read(tensor)), op_, ": expected each element of ",
              name, " to have its own memory, got one that overlaps itself (shape ", tensor.sizes(),
              ", strides ", tensor.strides(), "); clone it first");
  // Only memory that NumPy or a file lends pays for the system call.
  TORCH_CHECK(!tensor.is_cpu() || interop::owns_its_memory(tensor) ||
                  interop::is_resident(tensor) || tensor.numel() == 0 ||
                  !platform::is_write_protected(tensor.const_data_ptr()),
              op_, ": expected ", name, " to be writable, got read-only memory; clone it first");
}

void Checker::disjoint(const char* name, const Tensor& written, const char* other_name,
                       const Tensor& other) const {
  TORCH_CHECK(!runtime::overlap(runtime::read(written), runtime::read(other)), op_, ": expected ",
              other_name, " not to overlap ", name, " in memory; clone it first");
}

}  // namespace gpuops::ops
