// From tensors to a Map: torch's TensorIterator broadcasts, promotes, allocates and checks.
#include "ops/aten/elementwise/op.h"

#include <ATen/TensorIterator.h>

#include "device/registration.h"
#include "ops/dtypes.h"

namespace gpuops::ops::elementwise {
namespace {

using device::decline_if;

Operand tensor_operand(const at::TensorIterator& iterator, int index, at::ScalarType type) {
  return {.type = shader_type(type),
          .address = reinterpret_cast<uintptr_t>(iterator.data_ptr(index)),
          .strides = c10::DimVector(iterator.strides(index))};
}

// The value as a tensor of `type` would hold it.
at::Scalar converted(const at::Scalar& value, at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return value;
    case at::kHalf:
      return static_cast<float>(at::Half(static_cast<float>(value.toDouble())));
    case at::kBFloat16:
      return static_cast<float>(at::BFloat16(static_cast<float>(value.toDouble())));
    case at::kByte:
      return static_cast<uint8_t>(value.toLong());
    case at::kChar:
      return static_cast<int8_t>(value.toLong());
    case at::kShort:
      return static_cast<int16_t>(value.toLong());
    case at::kInt:
      return static_cast<int32_t>(value.toLong());
    default:
      return value;
  }
}

// Spares the commonest case a trip through the dispatcher.
at::Scalar host_value(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
  return tensor.scalar_type() == at::kLong ? *tensor.const_data_ptr<int64_t>() : tensor.item();
}

std::tuple<bool, bool, bool, size_t> promotion_rank(const Tensor& scalar) {
  return {scalar.is_floating_point(), scalar.dtype() != at::kBool,
          !scalar.unsafeGetTensorImpl()->is_wrapped_number(), scalar.itemsize()};
}

at::TensorIterator iterate(unsigned traits, const Tensor& out, c10::ArrayRef<Argument> arguments) {
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(true).allow_cpu_scalars(true).add_output(out);
  config.promote_inputs_to_common_dtype(true);
  if ((traits & kPredicate) == 0) {
    config.cast_common_dtype_to_outputs(true).enforce_safe_casting_to_output(true);
    config.promote_integer_inputs_to_float((traits & kToReal) != 0);
  } else if (!out.defined()) {
    config.declare_static_dtype(at::kBool);
  }
  // The iterator takes one scalar from the host, so it gets the one that counts most in promotion.
  const Tensor* scalar = nullptr;
  for (const Argument& argument : arguments) {
    const auto* tensor = std::get_if<Tensor>(&argument);
    if (tensor == nullptr) continue;
    if (!tensor->is_cpu()) {
      config.add_const_input(*tensor);
    } else if (scalar == nullptr || promotion_rank(*tensor) > promotion_rank(*scalar)) {
      scalar = tensor;
    }
  }
  if (scalar != nullptr) config.add_const_input(*scalar);
  return config.build();
}

void check_dtypes(const at::TensorIterator& iterator, unsigned traits) {
  const at::ScalarType common = iterator.common_dtype();
  const unsigned kind = at::isFloatingType(common) ? kReals
                        : common == at::kBool      ? kBools
                                                   : kIntegers;
  decline_if(!device::has_kernels(common) || (traits & kind) == 0);
  if ((traits & kOneDtype) == 0) return;
  const int first = (traits & kPredicate) != 0 ? 1 : 0;
  for (int i = first; i < iterator.ntensors(); ++i) {
    decline_if(iterator.dtype(i) != common && !iterator.is_cpu_scalar(i));
  }
}

// The commonest powers have quicker kernels, and torch gives the roots their own special values.
uint32_t power_op(double exponent) {
  if (exponent == 1 || exponent == 2 || exponent == 3) return shader::SMALL_POW;
  return exponent == 0.5 ? shader::SQRT : exponent == -0.5 ? shader::RSQRT : shader::POW;
}

}  // namespace

Tensor apply(uint32_t op, unsigned traits, const Tensor& out, c10::ArrayRef<Argument> arguments) {
  const at::TensorIterator iterator = iterate(traits, out, arguments);
  check_dtypes(iterator, traits);
  const at::ScalarType common = iterator.common_dtype();
  const bool real = at::isFloatingType(common);
  const at::ScalarType rounding = real && (traits & kUnrounded) != 0 ? at::kFloat : common;
  Map map{.op = op,
          .real = real,
          .common = shader_type(rounding),
          .sizes = c10::DimVector(iterator.shape())};
  map.operands[0] = tensor_operand(iterator, 0, iterator.dtype(0));

  int input = 1;
  for (size_t i = 0; i < arguments.size(); ++i) {
    Operand operand;
    if (const auto* number = std::get_if<at::Scalar>(&arguments[i])) {
      decline_if(number->isComplex() || (!real && number->isFloatingPoint()));
      operand = scalar_operand(*number, real);
    } else if (const auto* tensor = std::get_if<Tensor>(&arguments[i]); tensor == nullptr) {
      continue;
    } else if (tensor->is_cpu()) {
      const at::Scalar value = converted(host_value(*tensor), rounding);
      if (op == shader::POW && i == 1) {
        decline_if(!real && value.toLong() < 0);
        map.op = power_op(value.toDouble());
      }
      operand = scalar_operand(value, real);
    } else {
      operand = tensor_operand(iterator, input++, tensor->scalar_type());
    }
    if (i + 1 < shader::OPERANDS) {
      map.operands[i + 1] = std::move(operand);
    } else {
      decline_if(operand.type != shader::SCALAR);
      map.extra |= operand.address << 32 * (i + 1 - shader::OPERANDS);
    }
  }
  const Tensor& result = iterator.output();
  decline_if(result.is_cpu());
  launch_map(result.device(), std::move(map));
  return result;
}

bool can_copy(at::ScalarType to, at::ScalarType from) {
  return to == from || (device::has_kernels(to) && device::has_kernels(from));
}

void copy(const Tensor& to, const Tensor& from) {
  const at::TensorIterator iterator = at::TensorIteratorConfig()
                                          .add_output(to)
                                          .add_const_input(from)
                                          .resize_outputs(false)
                                          .check_all_same_dtype(false)
                                          .build();
  // Within one dtype, bits move as integers, which keeps every NaN and denormal.
  const bool bits = to.dtype() == from.dtype();
  const at::ScalarType source = bits ? integer_of_size(from.itemsize()) : from.scalar_type();
  Map map{.real = at::isFloatingType(source),
          .common = shader_type(source),
          .sizes = c10::DimVector(iterator.shape()),
          .operands = {tensor_operand(iterator, 0, bits ? source : to.scalar_type()),
                       tensor_operand(iterator, 1, source)}};
  if (to.itemsize() == 16) {
    map.sizes.insert(map.sizes.begin(), 2);
    for (Operand& operand : std::span(map.operands).first(2)) {
      operand.strides.insert(operand.strides.begin(), 8);
    }
  }
  launch_map(to.device(), std::move(map));
}

}  // namespace gpuops::ops::elementwise
