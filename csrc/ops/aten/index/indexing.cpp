// Describes each way of indexing as an Indexing.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include <numeric>

#include "ops/aten/index/op.h"

namespace gpuops::ops::index {
namespace {

// An index with no axes yet. A tensor with no dimensions counts as having one.
Indexing into_dim(const Tensor& indexed, int64_t dim, const Tensor& index, const char* fault) {
  const bool scalar = indexed.dim() == 0;
  return {.indexed = indexed,
          .index = index,
          .step = scalar ? 1 : indexed.stride(dim),
          .limit = scalar ? 1 : indexed.size(dim),
          .fault = fault};
}

void add_whole_dim(Indexing& indexing, int64_t dim) {
  indexing.axes.push_back({indexing.indexed.size(dim), indexing.indexed.stride(dim), 0});
}

void add_index_dims(Indexing& indexing) {
  for (int64_t d = 0; d < indexing.index.dim(); ++d) {
    indexing.axes.push_back({indexing.index.size(d), 0, indexing.index.stride(d)});
  }
}

// An integer tensor on the device for each dimension, or an undefined one.
std::vector<Tensor> one_for_each_dim(const Tensor& indexed, const IndexList& indices) {
  std::vector<Tensor> integers;
  const auto add = [&](const Tensor& index) {
    integers.push_back(index.is_cpu() ? index.to(indexed.device()) : index);
  };
  for (const OptionalTensor given : indices) {
    const Tensor index = given.value_or(Tensor());
    if (!index.defined()) {
      integers.emplace_back();
    } else if (is_mask(index)) {
      for (const Tensor& coordinates : index.nonzero().unbind(1)) add(coordinates);
    } else {
      add(index);
    }
  }
  integers.resize(indexed.dim());
  return integers;
}

c10::DimVector broadcast_shape(const std::vector<Tensor>& indices, c10::IntArrayRef dims) {
  c10::DimVector shape;
  for (const int64_t dim : dims) {
    const c10::IntArrayRef sizes = indices[dim].sizes();
    TORCH_CHECK_INDEX(
        at::are_expandable(shape, sizes),
        "shape mismatch: indexing tensors could not be broadcast together with shapes ",
        c10::IntArrayRef(shape), ", ", sizes);
    shape = at::infer_size_dimvector(shape, sizes);
  }
  return shape;
}

// One index that stands for those of `dims`, in steps of their strides' common divisor.
Indexing into_dims(const Tensor& indexed, const std::vector<Tensor>& indices, c10::IntArrayRef dims,
                   const char* fault) {
  int64_t step = 0;
  for (const int64_t dim : dims) step = std::gcd(step, indexed.stride(dim));
  Indexing indexing{
      .indexed = indexed,
      .index = at::empty(broadcast_shape(indices, dims), indexed.options().dtype(at::kLong)),
      .step = step,
      .limit = 1,
      .fault = fault,
      .negatives = shader::SKIPPED};
  for (const int64_t dim : dims) {
    const int64_t steps = indexed.stride(dim) / std::max<int64_t>(step, 1);
    accumulate_keys(indexing.index, indices[dim].expand(indexing.index.sizes()), indexed.size(dim),
                    steps, fault, dim != dims.front());
    indexing.limit += std::max<int64_t>(indexed.size(dim) - 1, 0) * steps;
  }
  return indexing;
}

}  // namespace

c10::DimVector Indexing::sizes() const {
  c10::DimVector sizes;
  for (const IndexAxis& axis : axes) sizes.push_back(axis.size);
  return sizes;
}

bool Indexing::is_empty() const {
  return std::ranges::find(axes, 0, &IndexAxis::size) != axes.end();
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

void check_index_dtype(const char* op, const Tensor& index) {
  TORCH_CHECK(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt, op,
              "(): Expected dtype int32 or int64 for index, got ", dtype_name(index.scalar_type()));
}

Indexing elements_along(const Tensor& indexed, int64_t dim, const Tensor& index,
                        const char* fault) {
  Indexing indexing = into_dim(indexed, dim, index, fault);
  add_index_dims(indexing);
  for (int64_t d = 0; d < std::min(index.dim(), indexed.dim()); ++d) {
    if (d != dim) indexing.axes[d].indexed_stride = indexed.stride(d);
  }
  return indexing;
}

Indexing slices_along(const Tensor& indexed, int64_t dim, const Tensor& index, const char* fault) {
  Indexing indexing = into_dim(indexed, dim, index, fault);
  for (int64_t d = 0; d < dim; ++d) add_whole_dim(indexing, d);
  add_index_dims(indexing);
  for (int64_t d = dim + 1; d < indexed.dim(); ++d) add_whole_dim(indexing, d);
  return indexing;
}

void check_subscripts(const Tensor& indexed, const IndexList& indices) {
  int64_t dim = 0;
  for (const OptionalTensor given : indices) {
    const Tensor index = given.value_or(Tensor());
    const int64_t first = dim;
    dim += index.defined() && is_mask(index) ? index.dim() : 1;
    TORCH_CHECK_INDEX(dim <= indexed.dim(), "too many indices for tensor of dimension ",
                      indexed.dim());
    if (!index.defined()) continue;
    TORCH_CHECK(index.is_cpu() || index.device() == indexed.device(),
                "indices should be either on cpu or on the same device as the indexed tensor (",
                indexed.device(), ")");
    const at::ScalarType type = index.scalar_type();
    TORCH_CHECK_INDEX(is_mask(index) || type == at::kLong || type == at::kInt,
                      "tensors used as indices must be long, int, byte or bool tensors");
    TORCH_CHECK_INDEX(!is_mask(index) || index.sizes() == indexed.sizes().slice(first, dim - first),
                      "The shape of the mask ", index.sizes(),
                      " does not match the shape of the indexed tensor ", indexed.sizes(),
                      " at index ", first);
    if (type == at::kByte) {
      TORCH_WARN(
          "indexing with dtype torch.uint8 is now deprecated, please use torch.bool instead.");
    }
  }
}

Indexing subscripted(const Tensor& indexed, const IndexList& indices, const char* fault) {
  const std::vector<Tensor> integers = one_for_each_dim(indexed, indices);
  c10::DimVector dims;
  for (int64_t d = 0; d < indexed.dim(); ++d) {
    if (integers[d].defined()) dims.push_back(d);
  }
  device::decline_if(dims.empty());
  Indexing indexing = dims.size() == 1 ? into_dim(indexed, dims[0], integers[dims[0]], fault)
                                       : into_dims(indexed, integers, dims, fault);
  if (dims.size() == 1) indexing.negatives = shader::FROM_THE_END;
  const auto lists_once = [](const OptionalTensor& index) {
    return !index || !index->defined() || is_mask(*index);
  };
  indexing.distinct = std::all_of(indices.begin(), indices.end(), lists_once) &&
                      std::ranges::count(indexed.strides(), 0) == 0;

  // The indices' dimensions take the place of those they index, or come first if those lie apart.
  const int64_t place = dims.back() - dims.front() < std::ssize(dims) ? dims.front() : 0;
  for (int64_t d = 0; d < indexed.dim(); ++d) {
    if (d == place) add_index_dims(indexing);
    if (!integers[d].defined()) add_whole_dim(indexing, d);
  }
  return indexing;
}

}  // namespace gpuops::ops::index
