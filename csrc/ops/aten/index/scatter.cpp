// The ops that write at indices. Each has an in-place kernel, checked by torch's own rules where
// torch exports them.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/index_add_meta_dispatch.h>
#include <ATen/ops/index_copy_meta_dispatch.h>
#include <ATen/ops/index_reduce_meta_dispatch.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scatter_add_meta_dispatch.h>
#include <ATen/ops/scatter_meta_dispatch.h>
#include <ATen/ops/scatter_reduce_meta_dispatch.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "ops/aten/index/op.h"

namespace gpuops::ops::index {
namespace {

using namespace shaders::combine;
using Name = std::string_view;

// torch's checks have refused any other name.
Reduction reduction_named(Name name, bool with_target) {
  const uint32_t combine = name == "prod" || name == "multiply" ? PRODUCT
                           : name == "amax" || name == "max"    ? MAXIMUM
                           : name == "amin" || name == "min"    ? MINIMUM
                                                                : SUM;
  return {.combine = combine, .with_target = with_target, .averages = name == "mean"};
}

// Describes the same places in any tensor of one shape.
using Places = c10::function_ref<Indexing(const Tensor& indexed)>;

// The mean of integers is the floor of their sum over their count.
void reduce_at(const Tensor& self, Places places, const Tensor& source, Reduction reduction) {
  const bool integer_mean = reduction.averages && !self.is_floating_point();
  TORCH_CHECK(!integer_mean || self.scalar_type() != at::kBool, "the mean of bool is not defined");
  if (integer_mean) reduction.averages = false;
  scatter_reduce(places(self), source, reduction);
  if (!integer_mean) return;
  const Tensor counts = at::zeros(self.sizes(), self.options().dtype(at::kLong));
  scatter_reduce(places(counts), at::scalar_tensor(1, counts.options()), {});
  self.copy_(self.div(counts.add_(int{reduction.with_target}).clamp_min_(1), "floor"));
}

Indexing scattered(const Tensor& self, int64_t dim, const Tensor& index,
                   const char* fault = OUT_OF_BOUNDS("scatter")) {
  return elements_along(self, at::maybe_wrap_dim(dim, self.dim()), index, fault);
}

Tensor scatter_source(Tensor self, int64_t dim, const Tensor& index, const Tensor& source) {
  at::meta::scatter_(self, dim, index, source);
  scatter(scattered(self, dim, index), source);
  return self;
}

Tensor scatter_value(Tensor self, int64_t dim, const Tensor& index, const at::Scalar& value) {
  at::meta::scatter_(self, dim, index, value);
  fill(scattered(self, dim, index), value);
  return self;
}

Tensor scatter_source_reduce(Tensor self, int64_t dim, const Tensor& index, const Tensor& source,
                             Name name) {
  at::meta::scatter_(self, dim, index, source, name);
  scatter_reduce(scattered(self, dim, index), source, reduction_named(name, true));
  return self;
}

Tensor scatter_value_reduce(Tensor self, int64_t dim, const Tensor& index, const at::Scalar& value,
                            Name name) {
  at::meta::scatter_(self, dim, index, value, name);
  scatter_reduce(scattered(self, dim, index), at::scalar_tensor(value, self.options()),
                 reduction_named(name, true));
  return self;
}

Tensor scatter_add(Tensor self, int64_t dim, const Tensor& index, const Tensor& source) {
  at::meta::scatter_add_(self, dim, index, source);
  scatter_reduce(scattered(self, dim, index, OUT_OF_BOUNDS("scatter_add")), source, {});
  return self;
}

Tensor scatter_named(Tensor self, int64_t dim, const Tensor& index, const Tensor& source, Name name,
                     bool include_self) {
  at::meta::scatter_reduce_(self, dim, index, source, name, include_self);
  const auto places = [&](const Tensor& indexed) {
    return scattered(indexed, dim, index, OUT_OF_BOUNDS("scatter_reduce"));
  };
  reduce_at(self, places, source, reduction_named(name, include_self));
  return self;
}

// `index` is a vector or a scalar.
Indexing listed(const Tensor& self, int64_t dim, const Tensor& index, const char* fault) {
  return slices_along(self, at::maybe_wrap_dim(dim, self.dim()),
                      index.dim() == 0 ? index.view(1) : index, fault);
}

// The kernels trust the source's shape, which torch's checks leave open for scalars.
void check_source(const char* op, const Indexing& indexing, const Tensor& source) {
  const c10::DimVector sizes = indexing.sizes();
  TORCH_CHECK(source.dim() == 0 || source.sizes() == c10::IntArrayRef(sizes), op,
              "(): expected a source of shape ", c10::IntArrayRef(sizes), ", got ", source.sizes());
}

Tensor index_copy(Tensor self, int64_t dim, const Tensor& index, const Tensor& source) {
  at::meta::index_copy_(self, dim, index, source);
  const Indexing indexing = listed(self, dim, index, OUT_OF_BOUNDS("index_copy"));
  check_source("index_copy", indexing, source);
  scatter(indexing, source);
  return self;
}

Tensor index_add(Tensor self, int64_t dim, const Tensor& index, const Tensor& source,
                 const at::Scalar& alpha) {
  at::meta::index_add_(self, dim, index, source, alpha);
  const Indexing indexing = listed(self, dim, index, OUT_OF_BOUNDS("index_add"));
  check_source("index_add", indexing, source);
  const bool is_bool = self.scalar_type() == at::kBool;
  scatter_reduce(indexing, source, {.scale = is_bool ? at::Scalar(alpha.toBool()) : alpha});
  return self;
}

Tensor index_reduce(Tensor self, int64_t dim, const Tensor& index, const Tensor& source, Name name,
                    bool include_self) {
  at::meta::index_reduce_(self, dim, index, source, name, include_self);
  const auto places = [&](const Tensor& indexed) {
    return listed(indexed, dim, index, OUT_OF_BOUNDS("index_reduce"));
  };
  check_source("index_reduce", places(self), source);
  reduce_at(self, places, source, reduction_named(name, include_self));
  return self;
}

Indexing filled(const Tensor& self, int64_t dim, const Tensor& index) {
  TORCH_CHECK(!self.is_cpu() && !index.is_cpu(),
              "index_fill_(): Expected all tensors to be on the same device");
  TORCH_CHECK_INDEX(index.scalar_type() == at::kLong,
                    "index_fill_(): Expected dtype int64 for index.");
  TORCH_CHECK(index.dim() <= 1, "index_fill_(): Index has to be a vector/scalar");
  at::assert_no_overlap(self, index);
  Indexing indexing = listed(self, dim, index, OUT_OF_BOUNDS("index_fill"));
  indexing.negatives = shader::FROM_THE_END;
  return indexing;
}

Tensor fill_slices(const Tensor& self, int64_t dim, const Tensor& index, const at::Scalar& value) {
  fill(filled(self, dim, index), value);
  return self;
}

Tensor index_fill_tensor(const Tensor& self, int64_t dim, const Tensor& index,
                         const Tensor& value) {
  TORCH_CHECK(value.dim() == 0, "index_fill_ only supports a 0-dimensional value tensor, but got ",
              value.dim(), " dimension(s).");
  if (value.is_cpu()) return fill_slices(self, dim, index, value.item());
  scatter(filled(self, dim, index), value.to(self.scalar_type(), false, /*copy=*/true));
  return self;
}

void write_or_add(const Indexing& indexing, const Tensor& source, bool accumulate) {
  device::decline_if(accumulate && !device::has_kernels(source.scalar_type()));
  accumulate ? scatter_reduce(indexing, source, {}) : scatter(indexing, source);
}

// A list's only index, if that is a mask, shaped to broadcast against the indexed tensor.
Tensor sole_mask(const Tensor& self, const IndexList& indices) {
  Tensor mask;
  int64_t end = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    const Tensor index = or_undefined(indices.get(i));
    if (!index.defined()) continue;
    if (mask.defined() || !is_mask(index)) return {};
    mask = index;
    end = static_cast<int64_t>(i) + index.dim();
  }
  if (!mask.defined()) return {};
  for (; end < self.dim(); ++end) mask = mask.unsqueeze(-1);
  return mask.to(self.device(), at::kBool);
}

Tensor index_put(const Tensor& self, const IndexList& indices, const Tensor& given, bool accumulate,
                 bool /*unsafe*/) {
  check_subscripts(self, indices);
  // As on the CPU, one value under a mask is a masked_fill, which converts it.
  const Tensor mask = given.numel() == 1 ? sole_mask(self, indices) : Tensor();
  if (mask.defined() && !accumulate && !self.is_cpu() &&
      (given.is_cpu() || given.dtype() != self.dtype())) {
    return self.masked_fill_(mask, given.squeeze());
  }
  TORCH_CHECK(self.dtype() == given.dtype(),
              "Index put requires the source and destination dtypes match, got ", self.dtype(),
              " for the destination and ", given.dtype(), " for the source.");
  TORCH_CHECK(!self.is_cpu() && (!given.is_cpu() || given.dim() == 0),
              "index_put_: Expected all tensors to be on the same device, but found ",
              self.device(), " and ", given.device());
  at::assert_no_overlap(self, given);
  for (const OptionalTensor index : indices) {
    if (index && index->defined()) at::assert_no_overlap(self, *index);
  }
  const Tensor values = given.is_cpu() ? at::scalar_tensor(given.item(), self.options()) : given;

  // One value needs no count of the mask, so the host need not wait.
  const bool elementwise = values.numel() == 1 && values.dim() <= 1 &&
                           device::has_kernels(self.scalar_type()) &&
                           at::has_internal_overlap(self) != at::MemOverlap::Yes;
  if (elementwise && mask.defined()) {
    const Tensor value = values.squeeze();
    Tensor result = self;
    return at::where_out(result, mask, accumulate ? self.add(value) : value, self);
  }

  const Indexing indexing = subscripted(self, indices, OUT_OF_BOUNDS("index_put"));
  const c10::DimVector sizes = indexing.sizes();
  TORCH_CHECK(at::is_expandable_to(values.sizes(), sizes), "shape mismatch: value tensor of shape ",
              values.sizes(), " cannot be broadcast to indexing result of shape ",
              c10::IntArrayRef(sizes));
  write_or_add(indexing, *at::expand_size(values, sizes), accumulate);
  return self;
}

Tensor put(const Tensor& self, const Tensor& index, const Tensor& source, bool accumulate) {
  TORCH_CHECK(index.scalar_type() == at::kLong,
              "put_(): Expected a long tensor for index, but got ", index.scalar_type());
  TORCH_CHECK(self.dtype() == source.dtype(),
              "put_(): self and source expected to have the same dtype, but got ", self.dtype(),
              " and ", source.dtype());
  TORCH_CHECK_INDEX(
      source.numel() == index.numel(),
      "put_(): Expected source and index to have the same number of elements, but got ",
      source.numel(), " and ", index.numel());
  at::assert_no_internal_overlap(self);
  at::assert_no_overlap(self, index);
  at::assert_no_overlap(self, source);
  const Tensor packed = self.contiguous();
  Indexing indexing = slices_along(packed.view(-1), 0, index, OUT_OF_BOUNDS("put"));
  indexing.negatives = shader::FROM_THE_END;
  write_or_add(indexing, source.reshape(index.sizes()), accumulate);
  return packed.is_same(self) ? self : self.copy_(packed);
}

Tensor embedding_backward(const Tensor& gradient, const Tensor& indices, int64_t rows,
                          int64_t padding_index, bool scale_by_frequency) {
  check_index_dtype("embedding_backward", indices);
  TORCH_CHECK(
      gradient.is_floating_point() && gradient.dim() > 0,
      "embedding_backward: expected a floating-point gradient with a dimension of features");
  Tensor result = at::zeros({rows, gradient.size(-1)}, gradient.options());
  const Indexing indexing = slices_along(result, 0, indices, OUT_OF_BOUNDS("embedding_backward"));
  scatter_reduce(
      indexing, gradient.reshape(indexing.sizes()),
      {.with_target = false, .averages = scale_by_frequency, .ignored_index = padding_index});
  return result;
}

// Each window adds to the elements that it showed.
Tensor unfold_backward(const Tensor& gradient, at::IntArrayRef sizes, int64_t dim, int64_t size,
                       int64_t step) {
  TORCH_CHECK_VALUE(step > 0, "unfold_backward: step is ", step, " but must be > 0");
  Tensor result = at::zeros(sizes, gradient.options());
  if (sizes.empty()) return gradient.numel() == 0 ? result : result.copy_(gradient.squeeze());
  dim = at::maybe_wrap_dim(dim, result.dim());
  const Tensor windows =
      at::arange(sizes[dim], result.options().dtype(at::kLong)).unfold(0, size, step);
  Indexing indexing = slices_along(result, dim, windows, OUT_OF_BOUNDS("unfold_backward"));
  indexing.distinct = step >= size;
  scatter_reduce(indexing, gradient.movedim(-1, dim + 1).expand(indexing.sizes()), {});
  return result;
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("scatter_.src", &scatter_source, kAnyDtype);
  m.derive("scatter_.src", {"scatter.src", "scatter.src_out"});
  m.add("scatter_.value", &scatter_value, kAnyDtype);
  m.derive("scatter_.value", {"scatter.value", "scatter.value_out"});
  m.add("scatter_.reduce", &scatter_source_reduce);
  m.derive("scatter_.reduce", {"scatter.reduce", "scatter.reduce_out"});
  m.add("scatter_.value_reduce", &scatter_value_reduce);
  m.derive("scatter_.value_reduce", {"scatter.value_reduce", "scatter.value_reduce_out"});
  m.add("scatter_add_", &scatter_add);
  m.derive("scatter_add_", {"scatter_add", "scatter_add.out"});
  m.add("scatter_reduce_.two", &scatter_named);
  m.derive("scatter_reduce_.two", {"scatter_reduce.two", "scatter_reduce.two_out"});
  m.add("index_copy_", &index_copy, kAnyDtype);
  m.derive("index_copy_", {"index_copy", "index_copy.out"});
  m.add("index_add_", &index_add);
  m.derive("index_add_", {"index_add", "index_add.out"});
  m.add("index_reduce_", &index_reduce);
  m.derive("index_reduce_", {"index_reduce", "index_reduce.out"});
  m.add("index_fill_.int_Scalar", &fill_slices, kAnyDtype);
  m.add("index_fill_.int_Tensor", &index_fill_tensor, {.any_dtype = true, .host_scalars = true});
  m.add("_index_put_impl_", &index_put, {.any_dtype = true, .host_tensors = true});
  m.add("put_", &put, kAnyDtype);
  m.add("embedding_dense_backward", &embedding_backward);
  m.add("unfold_backward", &unfold_backward);
}

}  // namespace gpuops::ops::index
