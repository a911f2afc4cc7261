// Weights in a packed format, and the ops that every format has. See shaders/formats/decoder.glsl.
#pragma once

#include <torch/library.h>

#include "ops/checks.h"
#include "ops/product/plan.h"

namespace gpuops::ops::product {

// A [rows, columns] weight.
struct Packed {
  Packing packing;
  Tensor codes;                 // a band of rows for each index of its first dimension
  std::array<Tensor, 2> terms;  // a row for each; the second may be undefined
  c10::SymInt columns;

  int64_t rows() const { return terms[0].size(0); }
  // They start at a band.
  Packed part(runtime::Chunk rows) const;
  // Readies it for `bind`.
  Packed aligned() const;
  Weight bind(runtime::Launch& launch, runtime::Access access = runtime::Access::Read) const;
};

// Makes a format known to the ops by its name. `describe` raises unless the fields belong together.
struct Format {
  using Describe = Packed (*)(const Checker& check, at::TensorList fields,
                              const c10::SymInt& columns);

  Format(const char* name, const char* terms, Describe describe);
  static const Format& named(std::string_view name);

  const char* name;
  const char* terms;  // what errors call its floating fields
  Describe describe;
};

// packed.cpp: on real and checked tensors.

// Fills the contiguous `result`.
void launch_dequantize(const Packed& weight, const Tensor& result);
// result = a @ weight^T + bias if it is `linear`, and otherwise a @ weight. `a` and the contiguous
// `result` may have leading dimensions.
void multiply_packed(const Tensor& result, const Tensor& a, const Packed& weight, bool linear,
                     const Tensor& bias = {}, bool may_quantize_a = false);

// All but the last dimension as rows.
Tensor as_rows(const Tensor& tensor);

// packed_ops.cpp: with `meta`, these give only the shape.

c10::SymDimVector with_last_size(const Tensor& like, c10::SymInt last);
void check_linear(const Checker& check, const Packed& weight, const c10::SymInt& x_columns,
                  const OptionalTensor& bias);
Tensor dequantize(const Checker& check, const Packed& weight, std::optional<at::ScalarType> dtype,
                  bool meta);
Tensor linear(const char* op, const Format& format, const Tensor& x, at::TensorList fields,
              const c10::SymInt& columns, const OptionalTensor& bias, bool meta,
              bool may_quantize_x = false);
// The autograd kernel of a linear op, whose weight gets no gradient. `compute` calls the op again.
Tensor frozen_linear(const char* op, const Format& format, const OptionalTensor& x,
                     at::TensorList fields, const OptionalTensor& bias,
                     c10::function_ref<Tensor()> compute);
// Casts its first argument as F.linear would. The bias is added in float32 whatever its type.
void follow_autocast(torch::Library& library, const char* name);

}  // namespace gpuops::ops::product
