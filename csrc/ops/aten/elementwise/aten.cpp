// The elementwise ATen ops whose arguments need some arranging, which table.cpp cannot do.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ScalarOps.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include "device/registration.h"
#include "ops/aten/elementwise/op.h"
#include "ops/dtypes.h"

namespace gpuops::ops::elementwise {
namespace {

using at::Scalar;
using device::decline_if;
using std::optional;

constexpr unsigned kAll = kIntegers | kBools | kReals;

// The CPU converts the value, so that any dtype can be filled, with torch's checks for overflow.
Tensor& fill(Tensor& self, const Scalar& value) {
  const Tensor host = at::detail::scalar_tensor_static(value, self.scalar_type(), at::kCPU);
  if (self.itemsize() > 8) return self.copy_(host);
  const at::TensorIterator iterator = at::TensorIteratorConfig()
                                          .set_check_mem_overlap(false)
                                          .check_all_same_dtype(false)
                                          .add_output(self)
                                          .resize_outputs(false)
                                          .build();
  const uint32_t type = shader_type(integer_of_size(self.itemsize()));
  Map map{.real = false, .common = type, .sizes = c10::DimVector(iterator.shape())};
  map.operands[0] = {type, reinterpret_cast<uintptr_t>(iterator.data_ptr(0)),
                     c10::DimVector(iterator.strides(0))};
  map.operands[1].type = shader::SCALAR;
  std::memcpy(&map.operands[1].address, host.const_data_ptr(), self.itemsize());
  launch_map(self.device(), std::move(map));
  return self;
}

Tensor& fill_from_tensor(Tensor& self, const Tensor& value) {
  TORCH_CHECK(value.dim() == 0, "fill_ only supports 0-dimension value tensor but got tensor with ",
              value.dim(), " dimensions.");
  if (value.device() != self.device()) return self.fill_(value.item());
  return self.copy_(value.is_alias_of(self) ? value.clone() : value);
}

Tensor& zero(Tensor& self) {
  return fill(self, 0);
}

Tensor& masked_fill_from_tensor(Tensor& self, const Tensor& mask, const Tensor& value) {
  TORCH_CHECK(value.dim() == 0, "masked_fill_ only supports a 0-dimensional value tensor, but got ",
              "tensor with ", value.dim(), " dimension(s).");
  decline_if(mask.dtype() != at::kBool || !at::is_expandable_to(mask.sizes(), self.sizes()) ||
             at::has_internal_overlap(self) == at::MemOverlap::Yes);
  const Tensor cast =
      value.is_cpu() ? at::detail::scalar_tensor_static(value.item(), self.scalar_type(), at::kCPU)
                     : value.to(self.dtype());
  apply(shader::WHERE, kAll, self, {mask, cast, self});
  return self;
}

Tensor& masked_fill(Tensor& self, const Tensor& mask, const Scalar& value) {
  return masked_fill_from_tensor(
      self, mask, at::detail::scalar_tensor_static(value, self.scalar_type(), at::kCPU));
}

Tensor is_nan(const Tensor& self) {
  return self.ne(self);
}

Tensor nan_to_num(const Tensor& self, optional<double> nan, optional<double> positive,
                  optional<double> negative) {
  if (!self.is_floating_point()) return self.clone();
  const double most = self.dtype() == at::kHalf    ? 65504
                      : self.dtype() == at::kFloat ? std::numeric_limits<float>::max()
                                                   : 0x1.FEp127;
  return apply(shader::NAN_TO_NUM, kReals, {},
               {self, Scalar(nan.value_or(0)), Scalar(positive.value_or(most)),
                Scalar(negative.value_or(-most))});
}

Tensor hardtanh(const Tensor& self, const Scalar& least, const Scalar& most) {
  if (self.is_floating_point()) return self.clamp(least, most);
  decline_if(self.dtype() == at::kBool);
  return self.clamp(least.toLong(), most.toLong());
}

Tensor leaky_relu_backward(const Tensor& grad, const Tensor& self, const Scalar& slope,
                           bool is_result) {
  decline_if(is_result && slope.toDouble() < 0);
  return apply(shader::LEAKY_RELU_GRAD, kReals, {}, {grad, self, slope});
}

Tensor elu_backward(const Tensor& grad, const Scalar& alpha, const Scalar& scale,
                    const Scalar& input_scale, bool is_result, const Tensor& self) {
  decline_if(is_result && alpha.toDouble() < 0);
  const Scalar slope = alpha.toDouble() * scale.toDouble() * input_scale.toDouble();
  return apply(is_result ? shader::ELU_RESULT_GRAD : shader::ELU_GRAD, kReals, {},
               {grad, self, slope, input_scale, scale});
}

// Its gradient needs no buffer here.
std::tuple<Tensor, Tensor> log_sigmoid(const Tensor& self) {
  return {apply(shader::LOG_SIGMOID, kReals, {}, {self}), at::empty({0}, self.options())};
}

Tensor log_sigmoid_backward(const Tensor& grad, const Tensor& self, const Tensor& /*buffer*/) {
  return apply(shader::LOG_SIGMOID_GRAD, kReals, {}, {grad, self});
}

// out[i] = start + step * i
void write_progression(const Tensor& out, const Scalar& start, const Scalar& step, bool real) {
  Map map{
      .op = shader::ADD, .real = real, .common = real ? FLOAT32 : INT64, .sizes = {out.numel()}};
  map.operands = {Operand{shader_type(out.scalar_type()),
                          reinterpret_cast<uintptr_t>(out.mutable_data_ptr()),
                          {out.stride(0) * out.element_size()}},
                  scalar_operand(start, real), Operand{shader::INDEX, 0, {1}},
                  scalar_operand(step, real)};
  launch_map(out.device(), std::move(map));
}

bool is_whole(const Scalar& value) {
  return !value.isFloatingPoint() ||
         (std::trunc(value.toDouble()) == value.toDouble() && std::abs(value.toDouble()) < 0x1p53);
}

Tensor& arange(const Scalar& start, const Scalar& end, const Scalar& step, Tensor& out) {
  decline_if(out.dtype() == at::kBool);
  const int64_t count = out.dtype() == at::kLong
                            ? at::native::compute_arange_size<int64_t>(start, end, step)
                            : at::native::compute_arange_size<double>(start, end, step);
  if (out.numel() != count) at::native::resize_output(out, {count});
  const Tensor line = out.dim() == 1 ? out : at::empty({count}, out.options());
  write_progression(line, start, step,
                    out.is_floating_point() && !(is_whole(start) && is_whole(step)));
  return out.dim() == 1 ? out : out.copy_(line.view(out.sizes()));
}

// Each half counts from its own end, so that both ends are exact.
Tensor& linspace(const Scalar& start, const Scalar& end, int64_t steps, Tensor& out) {
  decline_if(steps < 0 || !out.is_floating_point() || start.isComplex() || end.isComplex());
  const Tensor line = at::empty({steps}, out.options());
  const double step =
      (end.toDouble() - start.toDouble()) / static_cast<double>(std::max<int64_t>(steps - 1, 1));
  const int64_t half = (steps + 1) / 2;
  write_progression(line.narrow(0, 0, half), start, step, true);
  const Tensor falling = at::empty({steps - half}, out.options());
  write_progression(falling, end, -step, true);
  line.narrow(0, half, steps - half).copy_(falling.flip(0));
  if (out.numel() != steps) at::native::resize_output(out, {steps});
  return out.copy_(line.view(out.sizes()));
}

Tensor& eye(int64_t rows, int64_t columns, Tensor& out) {
  decline_if(rows < 0 || columns < 0);
  out.resize_({rows, columns}).zero_().diagonal().fill_(1);
  return out;
}

Tensor& square_eye(int64_t rows, Tensor& out) {
  return eye(rows, rows, out);
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("fill_.Scalar", &fill, {.any_dtype = true});
  m.add("fill_.Tensor", &fill_from_tensor, {.any_dtype = true, .host_tensors = true});
  m.add("zero_", &zero, {.any_dtype = true});
  m.add("masked_fill_.Scalar", &masked_fill);
  m.add("masked_fill_.Tensor", &masked_fill_from_tensor, {.host_scalars = true});
  m.add("isnan", &is_nan);
  m.add("nan_to_num", &nan_to_num);
  m.derive("nan_to_num", {"nan_to_num.out"});
  m.add("hardtanh", &hardtanh);
  m.derive("hardtanh", {"hardtanh.out", "hardtanh_"});
  m.add("leaky_relu_backward", &leaky_relu_backward);
  m.add("elu_backward", &elu_backward);
  m.add("log_sigmoid_forward", &log_sigmoid);
  m.derive("log_sigmoid_forward", {"log_sigmoid_forward.output"});
  m.add("log_sigmoid_backward", &log_sigmoid_backward);
  m.add("arange.start_out", &arange);
  m.add("linspace.out", &linspace);
  m.add("eye.out", &square_eye);
  m.add("eye.m_out", &eye);
}

}  // namespace gpuops::ops::elementwise
