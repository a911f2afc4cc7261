// The ATen reductions. A call that torch would refuse is declined, so that the CPU says why.
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/aten/reduce/op.h"

namespace gpuops::ops::reduce {
namespace {

using at::IntArrayRef;
using at::OptionalIntArrayRef;
using at::ScalarType;
using device::decline_if;
using std::optional;
using Pair = std::tuple<Tensor, Tensor>;
using namespace shader;

// What is reduced, and the shape that is left.
struct Shape {
  Shape(const Tensor& self, Dims dims, bool keepdim) : reduced(dims) {
    for (int64_t d = 0; d < self.dim(); ++d) {
      if (reduced[d]) length *= self.size(d);
      if (!reduced[d] || keepdim) sizes.push_back(reduced[d] ? 1 : self.size(d));
    }
  }
  // No dimensions mean all of them.
  Shape(const Tensor& self, OptionalIntArrayRef dims, bool keepdim)
      : Shape(self, dims && !dims->empty() ? at::dim_list_to_bitset(dims, self.dim()) : ~Dims(),
              keepdim) {}

  Tensor empty(const Tensor& self, ScalarType type) const {
    decline_if(!device::has_kernels(type));
    return at::empty(sizes, self.options().dtype(type));
  }

  Dims reduced;
  c10::DimVector sizes;
  int64_t length = 1;
};

// torch converts the input to the result's dtype first, which matters only if that loses something.
Tensor reduce_as(const Reduction& reduction, const Tensor& self, const Shape& shape,
                 ScalarType type) {
  const Tensor result = shape.empty(self, type);
  const ScalarType own = self.scalar_type();
  const bool lossless =
      own == type || type == at::kFloat || (type == at::kLong && !self.is_floating_point());
  launch_reduction(reduction, lossless ? self : self.to(type), shape.reduced, result);
  return result;
}

template <uint32_t Op>
Tensor accumulate(const Tensor& self, OptionalIntArrayRef dims, bool keepdim,
                  optional<ScalarType> dtype) {
  const ScalarType type = dtype.value_or(self.is_floating_point() ? self.scalar_type() : at::kLong);
  return reduce_as({Op}, self, {self, dims, keepdim}, type);
}

Tensor product_along(const Tensor& self, int64_t dim, bool keepdim, optional<ScalarType> dtype) {
  return accumulate<PRODUCT>(self, dim, keepdim, dtype);
}

Tensor product(const Tensor& self, optional<ScalarType> dtype) {
  return accumulate<PRODUCT>(self, std::nullopt, false, dtype);
}

Tensor mean(const Tensor& self, OptionalIntArrayRef dims, bool keepdim,
            optional<ScalarType> dtype) {
  const ScalarType type = dtype.value_or(self.scalar_type());
  decline_if(!at::isFloatingType(type));
  const Shape shape(self, dims, keepdim);
  return reduce_as({SUM, static_cast<double>(shape.length)}, self, shape, type);
}

Tensor reduce_to(uint32_t op, const Tensor& self, const Shape& shape, ScalarType type) {
  const Tensor result = shape.empty(self, type);
  launch_reduction({op}, self, shape.reduced, result);
  return result;
}

Tensor count_nonzero(const Tensor& self, IntArrayRef dims) {
  return reduce_to(COUNT_NONZERO, self, {self, dims, false}, at::kLong);
}

// Here an empty list reduces nothing, and uint8 stays uint8.
template <uint32_t Op>
Tensor truth_along_several(const Tensor& self, OptionalIntArrayRef dims, bool keepdim) {
  const Shape shape(self, at::dim_list_to_bitset(dims, self.dim()), keepdim);
  return reduce_to(Op, self, shape, self.dtype() == at::kByte ? at::kByte : at::kBool);
}

template <uint32_t Op>
Tensor truth_along(const Tensor& self, int64_t dim, bool keepdim) {
  return truth_along_several<Op>(self, dim, keepdim);
}

template <uint32_t Op>
Tensor truth(const Tensor& self) {
  return truth_along_several<Op>(self, std::nullopt, false);
}

template <uint32_t Op>
Tensor extreme_along(const Tensor& self, IntArrayRef dims, bool keepdim) {
  const Shape shape(self, dims, keepdim);
  decline_if(shape.length == 0);
  return reduce_to(Op, self, shape, self.scalar_type());
}

template <uint32_t Op>
Tensor extreme(const Tensor& self) {
  return extreme_along<Op>(self, {}, false);
}

IntArrayRef as_list(const optional<int64_t>& dim) {
  return dim ? IntArrayRef(*dim) : IntArrayRef();
}

Pair extremes(const Tensor& self, optional<int64_t> dim, bool keepdim) {
  return {extreme_along<MINIMUM>(self, as_list(dim), keepdim),
          extreme_along<MAXIMUM>(self, as_list(dim), keepdim)};
}

Pair locate(uint32_t op, const Tensor& self, optional<int64_t> dim, bool keepdim) {
  const Shape shape(self, as_list(dim), keepdim);
  decline_if(shape.length == 0);
  const Tensor values = shape.empty(self, self.scalar_type());
  const Tensor indices = shape.empty(self, at::kLong);
  launch_reduction({op}, self, shape.reduced, values, indices);
  return {values, indices};
}

template <uint32_t Op>
Pair extreme_and_index(const Tensor& self, int64_t dim, bool keepdim) {
  return locate(Op, self, dim, keepdim);
}

template <uint32_t Op>
Tensor index_of_extreme(const Tensor& self, optional<int64_t> dim, bool keepdim) {
  decline_if(self.dtype() == at::kBool);
  return std::get<1>(locate(Op, self, dim, keepdim));
}

Pair moments(uint32_t op, const Tensor& self, const Shape& shape,
             const optional<at::Scalar>& correction, bool with_mean) {
  decline_if(!self.is_floating_point());
  const double freedom = static_cast<double>(shape.length) - correction.value_or(1).toDouble();
  if (freedom <= 0) {
    TORCH_WARN("var() or std(): degrees of freedom is <= 0");
  }
  const Tensor spread = shape.empty(self, self.scalar_type());
  const Tensor mean = with_mean ? shape.empty(self, self.scalar_type()) : Tensor();
  launch_reduction({op, std::max(freedom, 0.0)}, self, shape.reduced, spread, mean);
  return {spread, mean};
}

template <uint32_t Op>
Pair spread_and_mean(const Tensor& self, OptionalIntArrayRef dims,
                     const optional<at::Scalar>& correction, bool keepdim) {
  return moments(Op, self, {self, dims, keepdim}, correction, true);
}

template <uint32_t Op>
Tensor spread(const Tensor& self, OptionalIntArrayRef dims, const optional<at::Scalar>& correction,
              bool keepdim) {
  return std::get<0>(moments(Op, self, {self, dims, keepdim}, correction, false));
}

Tensor vector_norm(const Tensor& self, const at::Scalar& order, OptionalIntArrayRef dims,
                   bool keepdim, optional<ScalarType> dtype) {
  const ScalarType type = dtype.value_or(self.scalar_type());
  decline_if(!self.is_floating_point() || order.isComplex() ||
             c10::promoteTypes(type, self.scalar_type()) != type);
  const Shape shape(self, dims, keepdim);
  const double p = order.toDouble();
  decline_if(shape.length == 0 && (p < 0 || std::isinf(p)));
  const uint32_t op = p == 2          ? TWO_NORM
                      : p == 1        ? ONE_NORM
                      : p == 0        ? COUNT_NONZERO
                      : std::isinf(p) ? (p > 0 ? LARGEST_MAGNITUDE : LEAST_MAGNITUDE)
                                      : POWER_NORM;
  return reduce_as({.op = op, .exponent = p}, self, shape, type);
}

Tensor norm_as(const Tensor& self, const optional<at::Scalar>& order, IntArrayRef dims,
               bool keepdim, ScalarType dtype) {
  return vector_norm(self, order.value_or(2), dims, keepdim, dtype);
}

Tensor norm(const Tensor& self, const optional<at::Scalar>& order, IntArrayRef dims, bool keepdim) {
  return norm_as(self, order, dims, keepdim, self.scalar_type());
}

bool equal(const Tensor& self, const Tensor& other) {
  return self.sizes() == other.sizes() && self.eq(other).all().item<bool>();
}

Tensor trace(const Tensor& self) {
  decline_if(self.dim() != 2);
  return self.diagonal().sum();
}

}  // namespace

DEVICE_KERNELS(m) {
  const auto add = [&](const char* name, auto* kernel, const char* with_out) {
    m.add(name, kernel);
    m.derive(name, {with_out});
  };
  add("sum.dim_IntList", &accumulate<SUM>, "sum.IntList_out");
  add("nansum", &accumulate<NAN_SUM>, "nansum.out");
  add("prod.dim_int", &product_along, "prod.int_out");
  add("mean.dim", &mean, "mean.out");
  add("any", &truth<ANY>, "any.all_out");
  add("all", &truth<ALL>, "all.all_out");
  add("any.dim", &truth_along<ANY>, "any.out");
  add("all.dim", &truth_along<ALL>, "all.out");
  add("any.dims", &truth_along_several<ANY>, "any.dims_out");
  add("all.dims", &truth_along_several<ALL>, "all.dims_out");
  add("max", &extreme<MAXIMUM>, "max.unary_out");
  add("min", &extreme<MINIMUM>, "min.unary_out");
  add("amax", &extreme_along<MAXIMUM>, "amax.out");
  add("amin", &extreme_along<MINIMUM>, "amin.out");
  add("aminmax", &extremes, "aminmax.out");
  add("max.dim", &extreme_and_index<MAXIMUM>, "max.dim_max");
  add("min.dim", &extreme_and_index<MINIMUM>, "min.dim_min");
  add("argmax", &index_of_extreme<MAXIMUM>, "argmax.out");
  add("argmin", &index_of_extreme<MINIMUM>, "argmin.out");
  add("var.correction", &spread<VARIANCE>, "var.correction_out");
  add("std.correction", &spread<DEVIATION>, "std.correction_out");
  add("linalg_vector_norm", &vector_norm, "linalg_vector_norm.out");
  add("norm.ScalarOpt_dim", &norm, "norm.out");
  add("norm.ScalarOpt_dim_dtype", &norm_as, "norm.dtype_out");
  m.add("prod", &product);
  m.add("count_nonzero.dim_IntList", &count_nonzero);
  m.add("var_mean.correction", &spread_and_mean<VARIANCE>);
  m.add("std_mean.correction", &spread_and_mean<DEVIATION>);
  m.add("equal", &equal);
  m.add("trace", &trace);
}

}  // namespace gpuops::ops::reduce
