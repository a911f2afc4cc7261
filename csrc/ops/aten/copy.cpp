// Copies to, from and on the device, in any layout and between any dtypes.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "device/allocator.h"
#include "device/device.h"
#include "device/fallback.h"
#include "device/registration.h"
#include "device/transfers.h"
#include "ops/aten/elementwise/op.h"
#include "ops/common.h"
#include "runtime/graph.h"
#include "runtime/storage.h"

namespace gpuops::ops::copy {
namespace {

bool same_flags(const Tensor& a, const Tensor& b) {
  return a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

// Whether the two hold the same elements at the same places in one run of bytes.
bool lie_alike(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.sizes() != b.sizes() || !same_flags(a, b)) return false;
  return (a.is_contiguous() && b.is_contiguous()) ||
         (a.strides() == b.strides() && a.is_non_overlapping_and_dense());
}

// An uninitialized tensor on `device` that lies like `model`, which is dense.
Tensor twin_on(c10::Device device, const Tensor& model) {
  Tensor twin = at::empty_like(model, model.options().device(device));
  twin._set_conj(model.is_conj());
  twin._set_neg(model.is_neg());
  return twin;
}

void copy_on_device(const Tensor& to, const Tensor& from);

void copy_to_host(const Tensor& to, const Tensor& from) {
  Tensor source = from;
  if (!lie_alike(to, from) &&
      (!from.is_non_overlapping_and_dense() || to.sizes() == from.sizes())) {
    // The device gathers and transposes faster than the host does.
    const Tensor& model = to.sizes() == from.sizes() ? to : from;
    source = at::empty_like(model, from.options());
    source._set_conj(from.is_conj());
    source._set_neg(from.is_neg());
    copy_on_device(source, from);
  }
  const Tensor host = lie_alike(to, source) ? to : twin_on(c10::kCPU, source);
  device::download(from.device(), host.mutable_data_ptr(), source.const_data_ptr(), host.nbytes());
  if (!host.is_same(to)) to.copy_(host);
}

void copy_from_host(const Tensor& to, const Tensor& from, bool may_wait) {
  // A graph keeps a number, as it does one that an op takes.
  if (from.dim() == 0 && runtime::Graph::capturing() != nullptr) {
    to.fill_(from.to(to.scalar_type()).item());
    return;
  }
  Tensor host = from;
  const bool converts_there =
      from.dtype() == to.dtype() ||
      (device::has_kernels(to.scalar_type()) && device::has_kernels(from.scalar_type()));
  if (!from.is_non_overlapping_and_dense() || !converts_there || !same_flags(to, from)) {
    host = at::empty_like(from, from.options().dtype(to.dtype()).pinned_memory(false));
    host._set_conj(to.is_conj());
    host._set_neg(to.is_neg());
    host.copy_(from);
  }
  const Tensor target = lie_alike(to, host) ? to : twin_on(to.device(), host);
  device::upload(to.device(), target.mutable_data_ptr(), host.const_data_ptr(), host.nbytes(),
                 may_wait);
  if (!target.is_same(to)) copy_on_device(to, target);
}

void copy_on_device(const Tensor& to, const Tensor& from) {
  if (same_flags(to, from) && elementwise::can_copy(to.scalar_type(), from.scalar_type())) {
    elementwise::copy(to, from);
    return;
  }
  if (to.dtype() == from.dtype() && device::has_kernels(to.scalar_type())) {
    // Only one of them is a negated view. The kernel sees their memory and not their flags.
    elementwise::apply(elementwise::shader::NEG, elementwise::kIntegers | elementwise::kReals, to,
                       {from.expand(to.sizes())});
    return;
  }
  if (elementwise::copy_wide(to, from)) return;
  const std::string dtypes = dtype_name(from.scalar_type()) + " to " + dtype_name(to.scalar_type());
  device::fall_back_by("aten::copy_", dtypes, [&] {
    const Tensor host = at::empty_like(from, from.options().device(c10::kCPU));
    copy_to_host(host, from);
    copy_from_host(to, host, true);
  });
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (from.sizes() != to.sizes()) from.expand(to.sizes());  // raises if they do not broadcast
  if (to.numel() == 0) return to;
  at::assert_no_internal_overlap(to);
  for (const Tensor* tensor : {&to, &from}) {
    TORCH_CHECK(runtime::lies_within_storage(*tensor), "copy_: a tensor of shape ", tensor->sizes(),
                " reaches past its storage; was that freed or resized?");
  }
  device::heed_origin(from);
  if (from.device() == to.device()) {
    copy_on_device(to, from);
  } else if (to.is_cpu()) {
    copy_to_host(to, from);
  } else if (from.is_cpu()) {
    copy_from_host(to, from, !non_blocking);
  } else {
    to.copy_(from.cpu());
  }
  device::note_origin(to);
  return to;
}

// How the fallback writes its results back.
Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  if (to.sizes() != from.sizes()) to.resize_(from.sizes());
  return to.copy_(from);
}

at::Scalar read_scalar(const Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  const Tensor host = at::empty({}, self.options().device(c10::kCPU));
  TORCH_CHECK(runtime::lies_within_storage(self), "item: the tensor's storage has been freed");
  device::heed_origin(self);
  device::download(self.device(), host.mutable_data_ptr(), self.const_data_ptr(), self.itemsize());
  return host.item();
}

}  // namespace

DEVICE_KERNELS(m) {
  m.library().impl("_copy_from", TORCH_FN(copy_from));
  m.library().impl("_copy_from_and_resize", TORCH_FN(copy_from_and_resize));
  m.library().impl("_local_scalar_dense", TORCH_FN(read_scalar));
  // torch resolves these flags by copying, which would come here again.
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    for (const char* name : {"_copy_from", "_copy_from_and_resize"}) {
      m.library_for(key).impl(name, torch::CppFunction::makeFallthrough());
    }
  }
}

}  // namespace gpuops::ops::copy
