// The ops that read at indices.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/WrapDimUtils.h>

#include "ops/aten/index/op.h"
#include "ops/aten/scan/op.h"

namespace gpuops::ops::index {
namespace {

Tensor gather_elements(const Tensor& self, int64_t dim, const Tensor& index, bool /*sparse_grad*/) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  if (index.numel() > 0) {
    check_index_dtype("gather", index);
    TORCH_CHECK(std::max<int64_t>(self.dim(), 1) == std::max<int64_t>(index.dim(), 1),
                "Index tensor must have the same number of dimensions as input tensor");
    for (int64_t d = 0; d < self.dim(); ++d) {
      TORCH_CHECK(d == dim || index.size(d) <= self.size(d), "Size does not match at dimension ", d,
                  " expected index ", index.sizes(), " to be no larger than self ", self.sizes(),
                  " apart from dimension ", dim);
    }
  }
  return gather(elements_along(self, dim, index, OUT_OF_BOUNDS("gather")));
}

Tensor index_select(const Tensor& self, int64_t dim, const Tensor& index) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  TORCH_CHECK_INDEX(index.dim() <= 1, "index_select(): Index is supposed to be a vector");
  check_index_dtype("index_select", index);
  TORCH_CHECK(self.dim() > 0 || index.numel() == 1,
              "index_select(): Index to scalar can have only 1 value, got ", index.numel());
  // The result has as many dimensions as `self`.
  const Tensor list = self.dim() == 0 ? index.squeeze() : index.dim() == 0 ? index.view(1) : index;
  return gather(slices_along(self, dim, list, OUT_OF_BOUNDS("index_select or embedding")));
}

Tensor subscript(const Tensor& self, const IndexList& indices) {
  check_subscripts(self, indices);
  return gather(subscripted(self, indices, OUT_OF_BOUNDS("index")));
}

Tensor take(const Tensor& self, const Tensor& index) {
  TORCH_CHECK(index.scalar_type() == at::kLong,
              "take(): Expected a long tensor for index, but got ", index.scalar_type());
  Indexing indexing = slices_along(self.reshape(-1), 0, index, OUT_OF_BOUNDS("take"));
  indexing.negatives = shader::FROM_THE_END;
  return gather(indexing);
}

Tensor masked_select(const Tensor& self, const Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_select: expected BoolTensor for mask");
  const c10::DimVector sizes = at::infer_size_dimvector(self.sizes(), mask.sizes());
  return index::take(self.expand(sizes), scan::nonzero_positions(mask.expand(sizes)));
}

// It is a gather: each place of the mask reads the source at its rank among those that are set.
Tensor masked_scatter(const Tensor& self, const Tensor& mask, const Tensor& source) {
  TORCH_CHECK(mask.scalar_type() == at::kBool,
              "masked_scatter_ only supports boolean masks, but got mask with dtype ",
              mask.scalar_type());
  TORCH_CHECK(self.dtype() == source.dtype(),
              "masked_scatter: expected self and source to have same dtypes but got ", self.dtype(),
              " and ", source.dtype());
  at::assert_no_internal_overlap(self);
  const Tensor places = mask.expand(self.sizes()).reshape(-1);
  const Tensor ranks = places.cumsum(0).mul_(places).sub_(1).view(self.sizes());
  const Tensor values = source.is_alias_of(self) ? source.clone() : source;
  Indexing indexing =
      slices_along(values.reshape(-1), 0, ranks,
                   "masked_scatter: the source has fewer elements than the mask sets");
  indexing.negatives = shader::SKIPPED;
  gather_into(self, indexing);
  return self;
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("gather", &gather_elements, kAnyDtype);
  m.derive("gather", {"gather.out"});
  m.add("index_select", &index_select, kAnyDtype);
  m.derive("index_select", {"index_select.out"});
  m.add("index.Tensor", &subscript, {.any_dtype = true, .host_tensors = true});
  m.derive("index.Tensor", {"index.Tensor_out"});
  m.add("take", &take, kAnyDtype);
  m.derive("take", {"take.out"});
  m.add("masked_select", &masked_select, kAnyDtype);
  m.derive("masked_select", {"masked_select.out"});
  m.add("masked_scatter_", &masked_scatter, kAnyDtype);
}

}  // namespace gpuops::ops::index
