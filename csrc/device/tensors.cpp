// Making, resizing and viewing device tensors: all that needs no kernel.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>

#include "device/allocator.h"
#include "device/device.h"
#include "device/registration.h"

namespace gpuops::device {
namespace {

using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

void check_unpinned(optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
}

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout> /*layout*/,
             optional<c10::Device> device, optional<bool> pin_memory,
             optional<at::MemoryFormat> format) {
  check_unpinned(pin_memory);
  const c10::DeviceGuard guard(resolved(device));
  return at::detail::empty_generic(sizes, allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout> /*layout*/, optional<c10::Device> device,
                     optional<bool> pin_memory) {
  check_unpinned(pin_memory);
  const c10::DeviceGuard guard(resolved(device));
  return at::detail::empty_strided_generic(sizes, strides, allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

// It has no memory, and stands for zeros in some of torch's derivatives.
Tensor zero_tensor(at::IntArrayRef sizes, optional<at::ScalarType> dtype,
                   optional<at::Layout> /*layout*/, optional<c10::Device> device,
                   optional<bool> /*pin_memory*/) {
  at::native::ZeroTensorAllocator nothing(resolved(device));
  return at::detail::empty_generic(sizes, &nothing, kKeys.add(c10::DispatchKey::ZeroTensor),
                                   c10::dtype_or_default(dtype), std::nullopt);
}

// Grows the storage first, so that running out of memory leaves the tensor as it was.
void reshape(const Tensor& self, at::IntArrayRef sizes, at::IntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  const size_t bytes =
      at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), self.storage_offset());
  if (bytes > self.storage().nbytes())
    resize_storage(*self.storage().unsafeGetStorageImpl(), bytes);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

const Tensor& resize(const Tensor& self, at::IntArrayRef sizes, optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format Preserve");
  if (self.sizes() != sizes) reshape(self, sizes, c10::contiguous_strides(sizes));
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): as the schema requires
}

Tensor& set_to_storage(Tensor& self, c10::Storage storage, int64_t offset, at::IntArrayRef sizes,
                       at::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  const c10::DimVector dense = c10::contiguous_strides(sizes);
  reshape(self, sizes, strides.empty() ? at::IntArrayRef(dense) : strides);
  return self;
}

Tensor& set_to_nothing(Tensor& self) {
  return set_to_storage(self, at::empty({0}, self.options()).storage(), 0, {0}, {});
}

// Whether `self.data = from` is allowed. If it is not, `Module.to` makes new parameters, which
// unties shared weights and leaves an optimizer with the old ones.
bool can_take_data(const Tensor& self, const Tensor& from) {
  const auto is_plain = [](const Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) &&
           (tensor.is_cpu() || tensor.is_cuda() || tensor.is_privateuseone());
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

// Every stream is the same one.
void record_stream(Tensor& /*self*/, c10::Stream /*stream*/) {}

}  // namespace

DEVICE_KERNELS(m) {
  torch::Library& library = m.library();
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("set_", TORCH_FN(set_to_nothing));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_to_storage));
  library.impl("set_.source_Storage",
               static_cast<Tensor& (*)(Tensor&, c10::Storage)>(&at::native::set_));
  library.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  library.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  library.impl("record_stream", TORCH_FN(record_stream));
  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    m.library_for(key).impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data));
  }
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
}

}  // namespace gpuops::device
