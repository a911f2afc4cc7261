// Ops that look values up in a sequence or count them into bins.
#include <ATen/ScalarOps.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "device/registration.h"
#include "ops/aten/sort/op.h"

namespace gpuops::ops::sort {
namespace {

using Side = std::optional<std::string_view>;

// A longer sequence is worth sorting.
constexpr int64_t kMostUnsorted = 64;

Tensor packed_as(const Tensor& tensor, at::ScalarType type) {
  return (tensor.scalar_type() == type ? tensor : tensor.to(type)).contiguous();
}

// The number beside `other`, in the dtype in which torch compares the two.
Tensor beside(const at::Scalar& number, const Tensor& other) {
  const at::ScalarType type = at::result_type(other, number);
  device::decline_if(!device::has_kernels(type));
  return c10::scalar_to_tensor(number).to(type).to(other.device(), type, /*non_blocking=*/true);
}

Tensor searchsorted(const Tensor& sequences, const Tensor& values, bool out_int32, bool right,
                    Side side, const OptionalTensor& sorter) {
  constexpr const char* kOp = "torch.searchsorted(): ";
  TORCH_CHECK(!side || side == "left" || side == "right", kOp,
              "side can only be 'left' or 'right' but got ", side.value_or(""));
  TORCH_CHECK(!right || side != "left", kOp, "side and right can't be set to opposites");
  const int64_t leading = sequences.dim() - 1;
  TORCH_CHECK(leading >= 0, kOp, "boundaries tensor should have positive dimension");
  TORCH_CHECK(
      leading == 0 || (values.dim() == sequences.dim() &&
                       values.sizes().slice(0, leading) == sequences.sizes().slice(0, leading)),
      kOp, "expected boundaries of one dimension, or with the values' leading dimensions, got ",
      sequences.sizes(), " and ", values.sizes());
  const Tensor order = or_undefined(sorter);
  TORCH_CHECK(
      !order.defined() || (order.scalar_type() == at::kLong && order.sizes() == sequences.sizes()),
      kOp, "sorter must be a tensor of long dtype, of the same size as the boundaries");

  const at::ScalarType type = at::result_type(sequences, values);
  Tensor result =
      at::empty(values.sizes(), values.options().dtype(out_int32 ? at::kInt : at::kLong));
  launch_search(packed_as(order.defined() ? sequences.gather(-1, order) : sequences, type),
                packed_as(values, type), result,
                right || side == "right" ? shader::FIRST_GREATER : shader::FIRST_NOT_LESS);
  return result;
}

Tensor searchsorted_number(const Tensor& sequences, const at::Scalar& value, bool out_int32,
                           bool right, Side side, const OptionalTensor& sorter) {
  return sort::searchsorted(sequences, beside(value, sequences), out_int32, right, side, sorter);
}

Tensor bucketize(const Tensor& values, const Tensor& boundaries, bool out_int32, bool right) {
  TORCH_CHECK(boundaries.dim() == 1, "bucketize: boundaries tensor must be 1 dimension, but got ",
              boundaries.dim());
  return sort::searchsorted(boundaries, values, out_int32, right, {}, {});
}

Tensor bucketize_number(const at::Scalar& value, const Tensor& boundaries, bool out_int32,
                        bool right) {
  return sort::bucketize(beside(value, boundaries), boundaries, out_int32, right);
}

Tensor isin(const Tensor& elements, const Tensor& tests, bool /*assume_unique*/, bool invert) {
  TORCH_CHECK(elements.scalar_type() != at::kBool && tests.scalar_type() != at::kBool,
              "Unsupported input type encountered for isin(): Bool");
  const at::ScalarType type = at::result_type(elements, tests);
  Tensor sequence = packed_as(tests.dim() == 1 ? tests : tests.reshape(-1), type);
  const bool sorts = sequence.numel() > kMostUnsorted;
  if (sorts) sequence = std::get<0>(first_in_order(sequence, 0, sequence.numel(), false));
  Tensor result = at::empty(elements.sizes(), elements.options().dtype(at::kBool));
  launch_search(sequence, packed_as(elements, type), result,
                sorts ? shader::IS_IN_SORTED : shader::IS_IN_UNSORTED, invert);
  return result;
}

Tensor is_number(const Tensor& elements, const at::Scalar& test, bool /*assume_unique*/,
                 bool invert) {
  return invert ? elements.ne(test) : elements.eq(test);
}

Tensor number_isin(const at::Scalar& element, const Tensor& tests, bool assume_unique,
                   bool invert) {
  return sort::isin(beside(element, tests), tests, assume_unique, invert);
}

// Position i of the result names the repeat that covers it.
Tensor repeat_interleave(const Tensor& repeats, std::optional<int64_t> output_size) {
  TORCH_CHECK(repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat");
  TORCH_CHECK(repeats.scalar_type() == at::kLong || repeats.scalar_type() == at::kInt,
              "repeat_interleave: repeats has to be Long or Int tensor");
  if (repeats.numel() == 0) return repeats.clone();
  assert_nonzero(repeats.min().ge(0), "repeat_interleave: repeats can not be negative");
  const Tensor ends = repeats.cumsum(0);
  if (output_size) {
    assert_nonzero(ends[-1].eq(*output_size),
                   "repeat_interleave: output_size is not the sum of the repeats");
  }
  const int64_t size = output_size ? *output_size : ends[-1].item<int64_t>();
  Tensor result = at::empty({size}, repeats.options());
  launch_search(ends, at::arange(size, ends.options()), result, shader::FIRST_GREATER);
  return result;
}

// Integers are taken as on CUDA, which mixtures of experts rely on.
Tensor histc(const Tensor& self, int64_t count, const at::Scalar& min, const at::Scalar& max) {
  TORCH_CHECK(self.scalar_type() != at::kBool, "torch.histc: not implemented for bool");
  TORCH_CHECK(count > 0, "torch.histc: bins must be > 0, but got ", count);
  TORCH_CHECK(std::isfinite(min.toDouble()) && std::isfinite(max.toDouble()),
              "torch.histc: range of [", min, ", ", max, "] is not finite");
  Bins bins{.count = count, .low = min.toFloat(), .high = max.toFloat()};
  TORCH_CHECK(bins.low <= bins.high, "torch.histc: max must be larger than min");
  if (bins.low == bins.high && self.numel() > 0) {
    bins.range = at::stack({self.min(), self.max()}).to(at::kFloat);
  }
  return count_into_bins(self.contiguous(), bins).to(self.scalar_type());
}

Tensor bincount(const Tensor& self, const OptionalTensor& optional_weights, int64_t minlength) {
  const Tensor weights = or_undefined(optional_weights);
  TORCH_CHECK(minlength >= 0, "bincount: minlength should be >= 0");
  constexpr const char* kOnly = "bincount only supports 1-d non-negative integral inputs.";
  TORCH_CHECK(self.dim() == 1 && at::isIntegralType(self.scalar_type(), false), kOnly);
  if (self.numel() == 0) return at::zeros({minlength}, self.options().dtype(at::kLong));
  TORCH_CHECK(!weights.defined() || weights.sizes() == self.sizes(),
              "bincount: weights should be 1-d and have the same length as input");
  // Other weights give float64.
  device::decline_if(weights.defined() && weights.scalar_type() != at::kFloat);
  const Tensor range = at::stack({self.min(), self.max()}).cpu();
  TORCH_CHECK(range[0].item<int64_t>() >= 0, kOnly);
  const auto largest = range[1].item<int64_t>();
  TORCH_CHECK(largest < INT64_MAX, "bincount: maximum value of input overflowed");
  const int64_t count = std::max(largest + 1, minlength);
  if (weights.defined()) {
    return at::zeros({count}, weights.options()).index_add_(0, self.to(at::kLong), weights);
  }
  return count_into_bins(self.contiguous(), {.count = count, .are_the_values = true}).to(at::kLong);
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("searchsorted.Tensor", &searchsorted);
  m.derive("searchsorted.Tensor", {"searchsorted.Tensor_out"});
  m.add("searchsorted.Scalar", &searchsorted_number);
  m.derive("searchsorted.Scalar", {"searchsorted.Scalar_out"});
  m.add("bucketize.Tensor", &bucketize);
  m.derive("bucketize.Tensor", {"bucketize.Tensor_out"});
  m.add("bucketize.Scalar", &bucketize_number);
  m.add("isin.Tensor_Tensor", &isin);
  m.derive("isin.Tensor_Tensor", {"isin.Tensor_Tensor_out"});
  m.add("isin.Tensor_Scalar", &is_number);
  m.derive("isin.Tensor_Scalar", {"isin.Tensor_Scalar_out"});
  m.add("isin.Scalar_Tensor", &number_isin);
  m.derive("isin.Scalar_Tensor", {"isin.Scalar_Tensor_out"});
  m.add("repeat_interleave.Tensor", &repeat_interleave);
  m.add("histc", &histc);
  m.derive("histc", {"histc.out"});
  m.add("bincount", &bincount);
}

}  // namespace gpuops::ops::sort
