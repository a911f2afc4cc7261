// Elementwise ops on the device, for the other families too.
#pragma once

#include <variant>

#include "ops/common.h"
#include "shaders/elementwise/parameters.h"

namespace gpuops::ops::elementwise {

namespace shader = shaders::elementwise;

// One operand of a kernel.
struct Operand {
  uint32_t type = ABSENT;
  Address address = 0;     // or a scalar's bits, or the first index
  c10::DimVector strides;  // in bytes, for the dimensions of its Map; none for a scalar
};

// result = op(a, b, c) over some sizes, innermost first.
struct Map {
  uint32_t op = shader::COPY;
  bool real = true;
  uint32_t common = FLOAT32;
  c10::DimVector sizes;
  std::array<Operand, shader::OPERANDS> operands;
  uint64_t extra = 0;
};

// kernels.cpp
void launch_map(c10::Device device, Map map);
// A scalar as the kernel for reals or integers takes it.
Operand scalar_operand(const at::Scalar& value, bool real);

// Whether `copy` converts between the two.
bool can_copy(at::ScalarType to, at::ScalarType from);
// Both are on one device, and `from` broadcasts.
void copy(const Tensor& to, const Tensor& from);

// wide.cpp: the same to and from float64, and for a conjugate. False if it has no kernel.
bool copy_wide(const Tensor& to, const Tensor& from);

// What an op takes and gives.
enum Trait : uint8_t {
  kIntegers = 1,  // it has a kernel for integers
  kBools = 2,
  kReals = 4,
  kToReal = 8,      // integers and bools become the default floating dtype
  kPredicate = 16,  // the result is bool
  kOneDtype = 32,   // nothing is promoted or cast
  kUnrounded = 64,  // a scalar keeps float32's precision beside a 16-bit tensor
};

// A tensor, which decides the result's dtype with the others, or a number, which does not.
using Argument = std::variant<std::monostate, Tensor, at::Scalar>;

// Broadcasts and promotes as torch does, and declines what the traits rule out. `out` may be
// undefined. Arguments after the third are numbers.
Tensor apply(uint32_t op, unsigned traits, const Tensor& out, c10::ArrayRef<Argument> arguments);

}  // namespace gpuops::ops::elementwise
