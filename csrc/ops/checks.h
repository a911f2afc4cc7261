// Checks of an op's tensor arguments.
#pragma once

#include "ops/common.h"

namespace gpuops::ops {

// Kernels index a row's elements, and the rows' small side arrays, with 32 bits.
constexpr int64_t kMaxDimension = (int64_t{1} << 31) - (int64_t{1} << 16);

// Words each error as "op: expected argument to ..., got ...". Works on symbolic shapes.
class Checker {
 public:
  // `first` decides the device that the other tensors must be on.
  Checker(const char* op, const char* first_name, const Tensor& first);

  void tensor(const char* name, const Tensor& tensor) const;
  void floating(const char* name, const Tensor& tensor) const;
  void index(const char* name, const Tensor& tensor) const;
  void dtype(const char* name, const Tensor& tensor, at::ScalarType expected) const;
  void shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected) const;
  // These need real tensors.
  void dimension(const char* what, int64_t size) const;
  void writable(const char* name, const Tensor& tensor) const;
  void disjoint(const char* name, const Tensor& written, const char* other_name,
                const Tensor& other) const;

  const char* op() const { return op_; }

 private:
  const char* op_;
  const char* first_name_;
  c10::Device device_;
};

// Refuses forward-mode AD, whose tangent would otherwise be dropped silently.
bool wants_grad(std::string_view op, const Tensor& tensor);

// Refuses sparse, nested and quantized tensors.
void check_dense(std::string_view op, std::string_view name, const Tensor& tensor);

}  // namespace gpuops::ops
