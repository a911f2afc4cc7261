// cumsum, cumprod, logcumsumexp, cummax, cummin and nonzero.
#include <ATen/WrapDimUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/aten/scan/op.h"

namespace gpuops::ops::scan {
namespace {

using namespace shaders::combine;
using OptionalType = std::optional<at::ScalarType>;

Tensor scanned(const Tensor& self, int64_t dim, at::ScalarType type, uint32_t combine) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  device::decline_if(!device::has_kernels(type));
  // The kernel widens as it loads. Any other conversion may round, and comes first.
  const at::ScalarType widest = self.is_floating_point() ? at::kFloat : at::kLong;
  const Tensor source = type == widest || type == self.scalar_type() ? self : self.to(type);
  Tensor result = at::empty(self.sizes(), self.options().dtype(type));
  launch_scan(source.contiguous(), result, dim, combine);
  return result;
}

template <uint32_t kCombine>
Tensor cumulative(const Tensor& self, int64_t dim, OptionalType type) {
  const at::ScalarType promoted = self.is_floating_point() ? self.scalar_type() : at::kLong;
  return scanned(self, dim, type.value_or(promoted), kCombine);
}

// The output chooses the dtype, so these forms cannot be derived.
template <uint32_t kCombine>
Tensor cumulative_out(const Tensor& self, int64_t dim, OptionalType type, const Tensor& out) {
  TORCH_CHECK(type.value_or(out.scalar_type()) == out.scalar_type(),
              "Expected out tensor to have dtype ", type.value_or(out.scalar_type()), ", but got ",
              out.scalar_type(), " instead");
  const Tensor result = scanned(self, dim, out.scalar_type(), kCombine);
  at::native::resize_output(out, result.sizes());
  return out.copy_(result);
}

template <uint32_t kCombine>
Tensor cumulative_in_place(const Tensor& self, int64_t dim, OptionalType type) {
  return cumulative_out<kCombine>(self, dim, type, self);
}

Tensor logcumsumexp(const Tensor& self, int64_t dim) {
  TORCH_CHECK(self.is_floating_point(), "logcumsumexp: expected a floating-point tensor, got ",
              dtype_name(self.scalar_type()));
  return scanned(self, dim, self.scalar_type(), LOG_SUM_EXP);
}

// An extreme's index is the last so far at which the element equalled the extreme, or was NaN.
template <uint32_t kCombine>
void running_extreme(const Tensor& self, const Tensor& values, const Tensor& indices, int64_t dim) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  const Tensor extremes = scanned(self, dim, self.scalar_type(), kCombine);
  c10::DimVector along(self.dim(), 1);
  along[dim] = self.size(dim);
  const Tensor positions = at::arange(self.size(dim), indices.options()).view(along);
  const Tensor leads = self.eq(extremes).bitwise_or_(self.ne(self));
  indices.copy_(scanned(positions.mul(leads), dim, at::kLong, MAXIMUM));
  values.copy_(extremes);
}

Tensor nonzero(const Tensor& self) {
  const Tensor rest = nonzero_positions(self);
  if (self.dim() == 1) return rest.unsqueeze(1);
  const Tensor coordinates = at::empty({self.dim(), rest.numel()}, rest.options());
  if (coordinates.numel() == 0) return coordinates.t();
  for (int64_t d = self.dim() - 1; d > 0; --d) {
    coordinates[d].copy_(rest.remainder(self.size(d)));
    rest.div_(self.size(d), "trunc");
  }
  coordinates[0].copy_(rest);
  return coordinates.t();
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("cumsum", &cumulative<SUM>);
  m.add("cumsum.out", &cumulative_out<SUM>);
  m.add("cumsum_", &cumulative_in_place<SUM>);
  m.add("cumprod", &cumulative<PRODUCT>);
  m.add("cumprod.out", &cumulative_out<PRODUCT>);
  m.add("cumprod_", &cumulative_in_place<PRODUCT>);
  m.add("_logcumsumexp", &logcumsumexp);
  m.derive("_logcumsumexp", {"_logcumsumexp.out"});
  m.add("_cummax_helper", &running_extreme<MAXIMUM>);
  m.add("_cummin_helper", &running_extreme<MINIMUM>);
  m.add("nonzero", &nonzero);
  m.derive("nonzero", {"nonzero.out"});
}

}  // namespace gpuops::ops::scan
