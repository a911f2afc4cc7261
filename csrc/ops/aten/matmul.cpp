// torch's matrix products on the device. All are one product of batches, seen through other shapes.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/product/kernels.h"

namespace gpuops::ops::product {
namespace {

using at::Scalar;
using at::ScalarType;

enum class Form : uint8_t {
  MatrixMatrix,  // mm
  Batches,       // bmm
  MatrixVector,  // mv
  Inner,         // dot
  Outer,         // addr
  BatchesSummed  // addbmm
};

// One call of any of the ops, whose arguments have been checked.
class Call {
 public:
  Call(Form form, const Tensor& a, const Tensor& b, std::optional<ScalarType> dtype = {})
      : form_(form),
        a_(a),
        b_(b),
        dtype_(dtype.value_or(a.scalar_type())),
        sizes_(checked_sizes()) {
    TORCH_CHECK(a.scalar_type() == b.scalar_type() || form == Form::Outer,
                "expected both operands to have the same dtype, but got: ", a.dtype(),
                " != ", b.dtype());
    device::decline_if(!is_float_type(a.scalar_type()) || a.scalar_type() != b.scalar_type());
    TORCH_CHECK(dtype_ == a.scalar_type() || dtype_ == at::kFloat,
                "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
  }

  Call& adding(const Tensor& addend, const Scalar& beta, const Scalar& alpha) {
    const bool usual_dtype = addend.scalar_type() == dtype_ || addend.dtype() == a_.dtype();
    // addr promotes its arguments, and has rules of its own for these scalars.
    device::decline_if(form_ == Form::Outer &&
                       (!usual_dtype || beta.isBoolean() || alpha.isBoolean()));
    TORCH_CHECK(usual_dtype, "self and mat2 must have the same dtype, but got ",
                addend.scalar_type(), " and ", b_.scalar_type());
    TORCH_CHECK(at::is_expandable_to(addend.sizes(), sizes_), "size mismatch: an input of shape ",
                addend.sizes(), " does not broadcast to the product's shape ",
                at::IntArrayRef(sizes_));
    alpha_ = alpha.toFloat();
    beta_ = beta.toFloat();
    if (beta_ != 0) addend_ = &addend;
    return *this;
  }

  Tensor fresh() const {
    Tensor result = at::empty(sizes_, a_.options().dtype(dtype_));
    launch(result);
    return result;
  }

  Tensor& into(Tensor& out) const {
    TORCH_CHECK(out.scalar_type() == dtype_, "Expected out tensor to have dtype ", dtype_,
                ", but got ", out.scalar_type(), " instead");
    if (is_read(out)) {
      const Tensor result = fresh();
      at::native::resize_output(out, sizes_);
      return out.copy_(result);
    }
    at::native::resize_output(out, sizes_);
    at::assert_no_internal_overlap(out);
    launch(out);
    return out;
  }

  Tensor& in_place(Tensor& self) const {
    // These two resize their input, as on the CPU.
    TORCH_CHECK(self.sizes() == sizes_ || form_ == Form::BatchesSummed || form_ == Form::Outer,
                "Bad in-place call: input tensor size ", self.sizes(), " and output tensor size ",
                at::IntArrayRef(sizes_), " should match");
    return into(self);
  }

 private:
  void check_dims(int64_t a_dims, int64_t b_dims) const {
    TORCH_CHECK(a_.dim() == a_dims && b_.dim() == b_dims, "expected a ", a_dims, "-D and a ",
                b_dims, "-D tensor, but got ", a_.dim(), "-D and ", b_.dim(), "-D tensors");
  }

  void check_fit(bool fits) const {
    TORCH_CHECK(fits, "mat1 and mat2 shapes cannot be multiplied (", c10::Join("x", a_.sizes()),
                " and ", c10::Join("x", b_.sizes()), ")");
  }

  c10::DimVector checked_sizes() const {
    switch (form_) {
      case Form::MatrixMatrix:
        check_dims(2, 2);
        check_fit(a_.size(1) == b_.size(0));
        return {a_.size(0), b_.size(1)};
      case Form::MatrixVector:
        check_dims(2, 1);
        check_fit(a_.size(1) == b_.size(0));
        return {a_.size(0)};
      case Form::Inner:
        check_dims(1, 1);
        check_fit(a_.size(0) == b_.size(0));
        return {};
      case Form::Outer:
        check_dims(1, 1);
        return {a_.size(0), b_.size(0)};
      default:
        check_dims(3, 3);
        check_fit(a_.size(0) == b_.size(0) && a_.size(2) == b_.size(1));
        if (form_ == Form::BatchesSummed) return {a_.size(1), b_.size(2)};
        return {a_.size(0), a_.size(1), b_.size(2)};
    }
  }

  // Whether writing `out` could change what the kernels have yet to read.
  bool is_read(const Tensor& out) const {
    const bool fits = out.sizes() == at::IntArrayRef(sizes_);
    const auto overlaps = [&](const Tensor& input) {
      return out.is_alias_of(input) &&
             (!fits || runtime::overlap(runtime::read(out), runtime::read(input)));
    };
    const bool accumulates = addend_ != nullptr && fits && addend_->is_same(out);
    return overlaps(a_) || overlaps(b_) ||
           (addend_ != nullptr && !accumulates && overlaps(*addend_));
  }

  void launch(const Tensor& result) const {
    if (form_ != Form::BatchesSummed) {
      launch(result, a_, b_);
      return;
    }
    const int64_t k = a_.size(0) * a_.size(2);
    launch(result, a_.transpose(0, 1).reshape({sizes_[0], k}), b_.reshape({k, sizes_[1]}));
  }

  void launch(const Tensor& result, const Tensor& a, const Tensor& b) const {
    Product product{.type = float_type(a),
                    .result = matrices(result, runtime::Access::Write),
                    .a = matrices(a),
                    .b = matrices(b),
                    .alpha = alpha_,
                    .beta = beta_,
                    .batched = form_ == Form::Batches};
    if (addend_ != nullptr) product.addend = matrices(*addend_);
    // Vectors are rows so far.
    if (form_ == Form::MatrixVector) product.b = transposed(std::exchange(product.a, product.b));
    if (form_ == Form::Inner) product.b = transposed(product.b);
    if (form_ == Form::Outer) product.a = transposed(product.a);
    launch_product(result.device(), std::move(product));
  }

  Form form_;
  const Tensor& a_;
  const Tensor& b_;
  ScalarType dtype_;
  c10::DimVector sizes_;
  const Tensor* addend_ = nullptr;
  float alpha_ = 1;
  float beta_ = 0;
};

// The overloads of a form. With a `Dtype`, they are those that name the result's.
template <Form kForm, class... Dtype>
struct Overloads {
  static Tensor plain(const Tensor& a, const Tensor& b, Dtype... dtype) {
    return Call(kForm, a, b, dtype...).fresh();
  }
  static Tensor& plain_out(const Tensor& a, const Tensor& b, Dtype... dtype, Tensor& out) {
    return Call(kForm, a, b, dtype...).into(out);
  }
  static Tensor added(const Tensor& self, const Tensor& a, const Tensor& b, Dtype... dtype,
                      const Scalar& beta, const Scalar& alpha) {
    return Call(kForm, a, b, dtype...).adding(self, beta, alpha).fresh();
  }
  static Tensor& added_out(const Tensor& self, const Tensor& a, const Tensor& b, Dtype... dtype,
                           const Scalar& beta, const Scalar& alpha, Tensor& out) {
    return Call(kForm, a, b, dtype...).adding(self, beta, alpha).into(out);
  }
  static Tensor& added_in_place(Tensor& self, const Tensor& a, const Tensor& b, const Scalar& beta,
                                const Scalar& alpha) {
    return Call(kForm, a, b).adding(self, beta, alpha).in_place(self);
  }
};

template <Form kForm>
void add_plain(device::Kernels& m, const std::string& name) {
  m.add(name.c_str(), &Overloads<kForm>::plain);
  m.add((name + ".out").c_str(), &Overloads<kForm>::plain_out);
}

template <Form kForm>
void add_added(device::Kernels& m, const std::string& name) {
  m.add(name.c_str(), &Overloads<kForm>::added);
  m.add((name + ".out").c_str(), &Overloads<kForm>::added_out);
  m.add((name + "_").c_str(), &Overloads<kForm>::added_in_place);
}

template <Form kForm>
void add_with_dtype(device::Kernels& m, const std::string& plain, const std::string& added) {
  using Typed = Overloads<kForm, ScalarType>;
  add_plain<kForm>(m, plain);
  add_added<kForm>(m, added);
  m.add((plain + ".dtype").c_str(), &Typed::plain);
  m.add((plain + ".dtype_out").c_str(), &Typed::plain_out);
  m.add((added + ".dtype").c_str(), &Typed::added);
  m.add((added + ".dtype_out").c_str(), &Typed::added_out);
}

}  // namespace

DEVICE_KERNELS(m) {
  add_with_dtype<Form::MatrixMatrix>(m, "mm", "addmm");
  add_with_dtype<Form::Batches>(m, "bmm", "baddbmm");
  add_plain<Form::MatrixVector>(m, "mv");
  add_added<Form::MatrixVector>(m, "addmv");
  add_plain<Form::Inner>(m, "dot");
  add_plain<Form::Inner>(m, "vdot");
  add_added<Form::Outer>(m, "addr");
  add_added<Form::BatchesSummed>(m, "addbmm");
}

}  // namespace gpuops::ops::product
