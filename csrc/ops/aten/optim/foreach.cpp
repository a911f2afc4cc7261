// torch's `_foreach_` ops that optimizers and gradient clipping use. Lists that the table cannot
// take go to torch's own loop over the tensors, which also raises for bad arguments.
#include <ATen/ops/_foreach_norm_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <cmath>

#include "device/registration.h"
#include "ops/aten/optim/table.h"

namespace gpuops::ops::optim {
namespace {

using torch::jit::Stack;

// A family of overloads, such as `_foreach_add_.List`.
struct Family {
  const char* name;
  uint32_t operation;
  std::initializer_list<const char*> overloads;
  float sign = 1;  // of alpha
};

bool is_real(const c10::IValue& scalar) {
  return scalar.isDouble() || scalar.isInt();
}

// One call's arguments, sorted by their kinds, so that one kernel serves all the overloads.
class Call {
 public:
  Call(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments, uint32_t operation)
      : work_{.operation = operation, .reads = 0, .writes = bit(shader::RESULT)},
        in_place_(schema.returns().empty()),
        rows_(arguments.front().toListRef().size()) {
    fits_ = !rows_.empty();
    for (size_t i = 0; i < arguments.size() && fits_; ++i) {
      fits_ = take(schema.arguments()[i].name(), arguments[i]);
    }
    if (operation == shader::ZERO || operation == shader::COPY) {
      work_.reads &= ~bit(shader::FIRST_INPUT);
    }
    if (!fits_ || !in_place_) return;
    for (Row& row : rows_) row.tensors[shader::RESULT] = row.tensors[shader::FIRST_INPUT];
    fits_ = !depend_on_each_other(rows_, work_, scalar_) &&
            std::ranges::none_of(rows_, is_frozen_by_inference_mode);
  }

  bool fits() const { return fits_; }

  // Returns the results, unless the op is in place.
  std::vector<Tensor> run(float sign) {
    std::vector<Tensor> results(in_place_ ? 0 : rows_.size());
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = at::empty_like(*rows_[i].tensors[shader::FIRST_INPUT]);
      rows_[i].tensors[shader::RESULT] = &results[i];
    }
    runtime::Launch launch(device());
    const shader::ForeachParameters parameters{.scalar = address_of(launch, scalar_),
                                               .alpha = sign * alpha_};
    for_each_page(launch, rows_, work_, [&](const Page& page) {
      auto kernel = shader::foreach (page.constants());
      kernel.SCALAR_TYPE = float_type(scalar_);
      page.dispatch(kernel, parameters);
    });
    launch.finish();
    // torch does this for single tensors only.
    if (in_place_) {
      for (const Row& row : rows_)
        row.tensors[shader::RESULT]->unsafeGetTensorImpl()->bump_version();
    }
    return results;
  }

 private:
  static bool is_frozen_by_inference_mode(const Row& row) {
    return row.tensors[shader::RESULT]->is_inference() && !c10::InferenceMode::is_enabled();
  }

  c10::Device device() const { return rows_.front().tensors[shader::FIRST_INPUT]->device(); }

  // Each of these tells whether the table can take the argument.
  bool take(const std::string& name, const c10::IValue& value) {
    if (value.isTensorList()) return take_tensors(value.toListRef());
    if (value.isList()) return take_scalars(value.toListRef());
    if (value.isTensor()) {
      return name == "scalars" ? take_packed_scalars(value.toTensor())
                               : take_scalar_tensor(value.toTensor());
    }
    if (name == "non_blocking") return true;
    if (!is_real(value)) return false;
    if (name == "alpha") {
      alpha_ = static_cast<float>(value.toScalar().toDouble());
    } else {
      set_scalar(value.toScalar().toDouble());
    }
    return true;
  }

  bool take_tensors(c10::ArrayRef<c10::IValue> list) {
    if (list.size() != rows_.size()) return false;
    const uint32_t slot = shader::FIRST_INPUT + std::popcount(work_.reads);
    work_.reads |= bit(slot);
    for (size_t i = 0; i < list.size(); ++i) {
      const Tensor& tensor = list[i].toTensor();
      rows_[i].tensors[slot] = &tensor;
      const bool fits = slot == shader::FIRST_INPUT
                            ? is_tabular(tensor) && tensor.device() == device()
                            : are_alike(*rows_[i].tensors[shader::FIRST_INPUT], tensor);
      if (!fits) return false;
    }
    return true;
  }

  bool take_scalars(c10::ArrayRef<c10::IValue> list) {
    if (list.size() != rows_.size() || !std::ranges::all_of(list, is_real)) return false;
    for (size_t i = 0; i < list.size(); ++i) {
      rows_[i].scalar = static_cast<float>(list[i].toScalar().toDouble());
    }
    return true;
  }

  bool take_packed_scalars(const Tensor& scalars) {
    if (!scalars.is_cpu() || !scalars.is_floating_point() || scalars.dim() != 1 ||
        std::cmp_not_equal(scalars.numel(), rows_.size()) || !scalars.is_contiguous()) {
      return false;
    }
    const Tensor floats = scalars.to(at::kFloat);
    for (size_t i = 0; i < rows_.size(); ++i) rows_[i].scalar = floats.const_data_ptr<float>()[i];
    return true;
  }

  bool take_scalar_tensor(const Tensor& scalar) {
    // Two tensors without dimensions promote each other.
    const auto promotes = [&](const Row& row) {
      const Tensor& tensor = *row.tensors[shader::FIRST_INPUT];
      return !in_place_ && tensor.dim() == 0 && tensor.dtype() != scalar.dtype();
    };
    if (scalar.dim() != 0 || !scalar.is_floating_point() || std::ranges::any_of(rows_, promotes)) {
      return false;
    }
    if (scalar.is_cpu()) {
      set_scalar(scalar.item<double>());
      return true;
    }
    scalar_ = scalar;
    return is_tabular(scalar) && scalar.device() == device();
  }

  void set_scalar(double value) {
    for (Row& row : rows_) row.scalar = static_cast<float>(value);
  }

  Work work_;
  bool in_place_;
  std::vector<Row> rows_;
  Tensor scalar_;  // on the device
  float alpha_ = 1;
  bool fits_;
};

class Elementwise final : public c10::OperatorKernel {
 public:
  explicit Elementwise(const Family& family) : operation_(family.operation), sign_(family.sign) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) const {
    const size_t count = op.schema().arguments().size();
    Call call(op.schema(), torch::jit::last(*stack, count), operation_);
    if (!call.fits()) {
      // Where the CPU has no kernel of its own, this is the composite one.
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
      return;
    }
    std::vector<Tensor> results = call.run(sign_);
    torch::jit::drop(*stack, count);
    if (!results.empty()) stack->emplace_back(std::move(results));
  }

 private:
  uint32_t operation_;
  float sign_;
};

std::optional<uint32_t> norm_operation(const at::Scalar& order) {
  if (order.isComplex() || order.isBoolean()) return std::nullopt;
  const double value = order.toDouble();
  if (value == 1) return shader::NORM_1;
  if (value == 2) return shader::NORM_2;
  if (value == INFINITY) return shader::NORM_INFINITY;
  return std::nullopt;
}

std::vector<Tensor> norm(at::TensorList tensors, const at::Scalar& order,
                         std::optional<at::ScalarType> dtype) {
  const auto operation = norm_operation(order);
  const auto fits = [&](const Tensor& tensor) {
    return is_tabular(tensor) && tensor.device() == tensors.front().device() &&
           tensor.numel() > 0 && (!dtype || dtype == tensor.scalar_type() || dtype == at::kFloat);
  };
  if (!operation || tensors.empty() || !std::ranges::all_of(tensors, fits)) {
    return at::native::foreach_tensor_norm_slow(tensors, order, dtype);
  }

  std::vector<Tensor> results(tensors.size());
  std::vector<Row> rows(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    results[i] =
        at::empty({}, tensors[i].options().dtype(dtype.value_or(tensors[i].scalar_type())));
    rows[i].tensors[shader::RESULT] = &results[i];
    rows[i].tensors[shader::FIRST_INPUT] = &tensors[i];
  }
  runtime::Launch launch(tensors.front().device());
  const Work work{.operation = *operation, .reads = bit(shader::FIRST_INPUT), .writes = 0};
  for_each_page(launch, rows, work, [&](const Page& page) {
    const shader::NormParameters parameters{
        .table = page.table(), .partials = launch.scratch(int64_t{4} * page.table().end_group)};
    page.dispatch(shader::foreach_norm(page.constants()), parameters);
    auto merge = shader::foreach_norm_merge(page.constants());
    if (dtype == at::kFloat) merge.TYPE = FLOAT32;
    launch.dispatch(merge, parameters, page.table().size);
  });
  launch.finish();
  return results;
}

}  // namespace

DEVICE_KERNELS(m) {
  const auto usual = {".Scalar", ".ScalarList", ".List"};
  const auto with_tensor = {".Scalar", ".ScalarList", ".List", ".Tensor"};
  const auto pointwise = {".Scalar", ".ScalarList", ".Tensor"};
  const auto unary = {""};
  const auto add = [&](const Family& family, const char* suffix) {
    for (const char* overload : family.overloads) {
      const std::string name = std::string("_foreach_") + family.name + suffix + overload;
      m.library().impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                         std::make_unique<Elementwise>(family)));
    }
  };
  for (const Family& family :
       {Family{"add", shader::ADD, with_tensor}, Family{"sub", shader::ADD, usual, -1},
        Family{"mul", shader::MULTIPLY, with_tensor}, Family{"div", shader::DIVIDE, with_tensor},
        Family{"maximum", shader::MAXIMUM, usual}, Family{"minimum", shader::MINIMUM, usual},
        Family{"clamp_min", shader::MAXIMUM, usual}, Family{"clamp_max", shader::MINIMUM, usual},
        Family{"lerp", shader::LERP, usual}, Family{"addcmul", shader::ADDCMUL, pointwise},
        Family{"addcdiv", shader::ADDCDIV, pointwise}, Family{"sqrt", shader::SQRT, unary},
        Family{"neg", shader::NEGATE, unary}, Family{"abs", shader::ABSOLUTE, unary},
        Family{"reciprocal", shader::RECIPROCAL, unary}}) {
    add(family, "");
    add(family, "_");
  }
  add({"zero", shader::ZERO, unary}, "_");
  add({"copy", shader::COPY, unary}, "_");
  m.library().impl("_foreach_norm.Scalar", TORCH_FN(norm));
}

}  // namespace gpuops::ops::optim
