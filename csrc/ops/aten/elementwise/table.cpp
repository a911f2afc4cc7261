// The ATen ops that are one elementwise kernel, with their arguments in the schema's order. A row
// covers every overload and form that the CPU has a kernel of its own for.
#include <ATen/ScalarOps.h>

#include "device/registration.h"
#include "ops/aten/elementwise/op.h"

namespace gpuops::ops::elementwise {
namespace {

using namespace shader;

constexpr unsigned kNumbers = kIntegers | kReals;
constexpr unsigned kAll = kNumbers | kBools;
constexpr unsigned kBits = kIntegers | kBools;
constexpr unsigned kFunction = kReals | kToReal;
constexpr unsigned kActivation = kReals | kOneDtype;
constexpr unsigned kComparison = kAll | kPredicate;

struct Row {
  std::string_view name;
  size_t arguments;  // without `out` and the mode
  uint32_t op;
  unsigned traits;
  std::string_view mode;  // the value of a string argument; empty for None and "none"
};

// clang-format off
constexpr auto kRows = std::to_array<Row>({
    {"add", 3, ADD, kAll | kUnrounded},
    {"sub", 3, SUB, kNumbers | kUnrounded},
    {"rsub", 3, RSUB, kNumbers | kUnrounded},
    {"mul", 2, MUL, kAll | kUnrounded},
    {"div", 2, DIV, kFunction | kUnrounded},
    {"div", 2, DIV_TRUNC, kNumbers | kUnrounded, "trunc"},
    {"div", 2, DIV_FLOOR, kNumbers | kUnrounded, "floor"},
    {"floor_divide", 2, DIV_FLOOR, kNumbers | kUnrounded},
    {"remainder", 2, REMAINDER, kNumbers},
    {"fmod", 2, FMOD, kNumbers},
    {"pow", 2, POW, kNumbers | kUnrounded},
    {"addcmul", 4, ADDCMUL, kNumbers},
    {"addcdiv", 4, ADDCDIV, kReals},
    {"lerp", 3, LERP, kActivation | kUnrounded},
    {"neg", 1, NEG, kNumbers | kOneDtype},
    {"abs", 1, ABS, kNumbers | kOneDtype},
    {"sign", 1, SIGN, kAll | kOneDtype},
    {"sgn", 1, SIGN, kAll | kOneDtype},
    {"copysign", 2, COPYSIGN, kFunction},
    {"floor", 1, FLOOR, kNumbers | kOneDtype},
    {"ceil", 1, CEIL, kNumbers | kOneDtype},
    {"round", 1, ROUND, kNumbers | kOneDtype},
    {"trunc", 1, TRUNC, kNumbers | kOneDtype},
    {"frac", 1, FRAC, kActivation},

    {"maximum", 2, MAXIMUM, kAll},
    {"minimum", 2, MINIMUM, kAll},
    {"fmax", 2, FMAX, kAll},
    {"fmin", 2, FMIN, kAll},
    {"clamp", 3, CLAMP, kAll},
    {"clamp_min", 2, MAXIMUM, kAll},
    {"clamp_max", 2, MINIMUM, kAll},
    {"where", 3, WHERE, kAll},

    {"eq", 2, EQ, kComparison},
    {"ne", 2, NE, kComparison},
    {"lt", 2, LT, kComparison},
    {"le", 2, LE, kComparison},
    {"gt", 2, GT, kComparison},
    {"ge", 2, GE, kComparison},
    {"signbit", 1, SIGNBIT, kComparison},
    {"logical_and", 2, LOGICAL_AND, kComparison},
    {"logical_or", 2, LOGICAL_OR, kComparison},
    {"logical_xor", 2, LOGICAL_XOR, kComparison},
    {"logical_not", 1, LOGICAL_NOT, kComparison},
    {"isposinf", 1, IS_POSITIVE_INFINITY, kComparison},
    {"isneginf", 1, IS_NEGATIVE_INFINITY, kComparison},
    {"bitwise_and", 2, AND, kBits},
    {"bitwise_or", 2, OR, kBits},
    {"bitwise_xor", 2, XOR, kBits},
    {"bitwise_not", 1, NOT, kBits | kOneDtype},
    {"bitwise_left_shift", 2, SHIFT_LEFT, kIntegers},
    {"bitwise_right_shift", 2, SHIFT_RIGHT, kIntegers},
    {"__lshift__", 2, SHIFT_LEFT, kIntegers},
    {"__rshift__", 2, SHIFT_RIGHT, kIntegers},
    {"__ilshift__", 2, SHIFT_LEFT, kIntegers},
    {"__irshift__", 2, SHIFT_RIGHT, kIntegers},

    {"reciprocal", 1, RECIPROCAL, kFunction},
    {"sqrt", 1, SQRT, kFunction},
    {"rsqrt", 1, RSQRT, kFunction},
    {"hypot", 2, HYPOT, kReals},
    {"exp", 1, EXP, kFunction},
    {"exp2", 1, EXP2, kFunction},
    {"expm1", 1, EXPM1, kFunction},
    {"log", 1, LOG, kFunction},
    {"log2", 1, LOG2, kFunction},
    {"log10", 1, LOG10, kFunction},
    {"log1p", 1, LOG1P, kFunction},
    {"logaddexp", 2, LOGADDEXP, kReals},
    {"xlogy", 2, XLOGY, kFunction},
    {"sin", 1, SIN, kFunction},
    {"cos", 1, COS, kFunction},
    {"tan", 1, TAN, kFunction},
    {"asin", 1, ASIN, kFunction},
    {"acos", 1, ACOS, kFunction},
    {"atan", 1, ATAN, kFunction},
    {"atan2", 2, ATAN2, kFunction},
    {"sinh", 1, SINH, kFunction},
    {"cosh", 1, COSH, kFunction},
    {"tanh", 1, TANH, kFunction},
    {"asinh", 1, ASINH, kFunction},
    {"acosh", 1, ACOSH, kFunction},
    {"atanh", 1, ATANH, kFunction},
    {"erf", 1, ERF, kFunction},
    {"erfc", 1, ERFC, kFunction},
    {"erfinv", 1, ERFINV, kFunction},

    {"relu", 1, RELU, kNumbers | kOneDtype},
    {"threshold", 3, THRESHOLD, kNumbers | kOneDtype},
    {"threshold_backward", 3, THRESHOLD_GRAD, kNumbers},
    {"sigmoid", 1, SIGMOID, kFunction},
    {"sigmoid_backward", 2, SIGMOID_GRAD, kReals},
    {"tanh_backward", 2, TANH_GRAD, kReals},
    {"logit", 2, LOGIT, kFunction},
    {"logit_backward", 3, LOGIT_GRAD, kReals},
    {"silu", 1, SILU, kActivation},
    {"silu_backward", 2, SILU_GRAD, kReals},
    {"gelu", 1, GELU, kActivation},
    {"gelu", 1, GELU_TANH, kActivation, "tanh"},
    {"gelu_backward", 2, GELU_GRAD, kReals},
    {"gelu_backward", 2, GELU_TANH_GRAD, kReals, "tanh"},
    {"leaky_relu", 2, LEAKY_RELU, kActivation},
    {"elu", 4, ELU, kActivation},
    {"softplus", 3, SOFTPLUS, kActivation},
    {"softplus_backward", 4, SOFTPLUS_GRAD, kReals},
    {"mish", 1, MISH, kActivation},
    {"mish_backward", 2, MISH_GRAD, kReals},
    {"hardsigmoid", 1, HARDSIGMOID, kActivation},
    {"hardsigmoid_backward", 2, HARDSIGMOID_GRAD, kReals},
    {"hardswish", 1, HARDSWISH, kActivation},
    {"hardswish_backward", 2, HARDSWISH_GRAD, kReals},
    {"hardtanh_backward", 4, HARDTANH_GRAD, kReals},
    {"hardshrink", 2, HARDSHRINK, kActivation},
    {"hardshrink_backward", 3, SHRINK_GRAD, kReals},
    {"softshrink", 2, SOFTSHRINK, kActivation},
    {"softshrink_backward", 3, SHRINK_GRAD, kReals},
    {"native_dropout_backward", 3, SCALED_PRODUCT, kReals},
});
// clang-format on

// Scalars of these names take part in type promotion.
bool is_promoted(const std::string& name) {
  return name == "self" || name == "other" || name == "exponent" || name == "min" || name == "max";
}

bool is_mode(const c10::Argument& argument) {
  return argument.name() == "rounding_mode" || argument.name() == "approximate";
}

bool fits(const at::Scalar& value, at::ScalarType type) {
  if (!value.isIntegral(false) || !at::isIntegralType(type, false) || type == at::kLong)
    return true;
  const int64_t half = int64_t{1} << (8 * c10::elementSize(type) - 1);
  const int64_t least = type == at::kByte ? 0 : -half;
  return value.toLong() >= least && value.toLong() < least + 2 * half;
}

// Whether torch refuses the call although the kernel could run it. The CPU then says why.
bool is_refused(const Row& row, c10::ArrayRef<c10::IValue> values) {
  const auto is_bool = [&](size_t i) {
    return values[i].isTensor() ? values[i].toTensor().dtype() == at::kBool : values[i].isBool();
  };
  switch (row.op) {
    case ADD:
      return values[2].isBool() && !is_bool(0);
    case SUB:
    case RSUB:
      return is_bool(0) || is_bool(1) || values[2].isBool();
    case WHERE:
      return !is_bool(0);
    case SOFTSHRINK:
      return values[1].toScalar().toDouble() < 0;
    case CLAMP:
      if (values[1].isNone() && values[2].isNone()) return true;
      [[fallthrough]];
    case MAXIMUM:
    case MINIMUM:
      return std::ranges::any_of(values, [&](const c10::IValue& value) {
        return value.isScalar() && !fits(value.toScalar(), values[0].toTensor().scalar_type());
      });
    default:
      return false;
  }
}

class Kernel {
 public:
  Kernel(std::span<const Row> modes, const c10::FunctionSchema& schema) : modes_(modes) {
    for (const c10::Argument& argument : schema.arguments()) {
      if (argument.alias_info() != nullptr) written_ = roles_.size();
      roles_.push_back(argument.is_out()              ? Role::Out
                       : is_mode(argument)            ? Role::Mode
                       : is_promoted(argument.name()) ? Role::Promoted
                                                      : Role::Plain);
    }
  }

  bool fits_row() const {
    const auto count = std::ranges::count_if(roles_, [](Role role) { return role < Role::Mode; });
    return std::cmp_equal(count, modes_.front().arguments);
  }

  void operator()(const c10::OperatorHandle& /*op*/, torch::jit::Stack& stack) const {
    const auto values = torch::jit::last(stack, roles_.size());
    c10::SmallVector<Argument, 5> arguments;
    std::string_view mode;
    for (size_t i = 0; i < roles_.size(); ++i) {
      const c10::IValue& value = values[i];
      if (roles_[i] == Role::Mode && value.isString() && value.toStringView() != "none") {
        mode = value.toStringView();
      }
      if (roles_[i] >= Role::Mode) continue;
      if (value.isTensor()) {
        arguments.push_back(value.toTensor().defined() ? Argument(value.toTensor()) : Argument());
      } else if (value.isNone()) {
        arguments.emplace_back();
      } else if (roles_[i] == Role::Promoted) {
        arguments.emplace_back(at::native::wrapped_scalar_tensor(value.toScalar()));
      } else {
        arguments.emplace_back(value.toScalar());
      }
    }
    const auto row = std::ranges::find(modes_, mode, &Row::mode);
    device::decline_if(row == modes_.end() || is_refused(*row, values));

    const Tensor out = written_ ? values[*written_].toTensor() : Tensor();
    Tensor result = apply(row->op, row->traits, out, arguments);
    torch::jit::drop(stack, roles_.size());
    stack.emplace_back(std::move(result));
  }

 private:
  enum class Role : uint8_t { Plain, Promoted, Mode, Out };

  std::span<const Row> modes_;
  std::vector<Role> roles_;
  std::optional<size_t> written_;
};

}  // namespace

DEVICE_KERNELS(m) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& full : dispatcher.getAllOpNames()) {
    if (!full.name.starts_with("aten::")) continue;
    const std::string name = full.name.substr(std::string_view("aten::").size());
    const auto is_its = [&](const Row& row) {
      return name.starts_with(row.name) &&
             (name.size() == row.name.size() || name.substr(row.name.size()) == "_");
    };
    const auto first = std::ranges::find_if(kRows, is_its);
    if (first == kRows.end()) continue;
    const auto op = dispatcher.findSchema(full);
    if (!op || !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    const Kernel kernel({first, std::find_if_not(first, kRows.end(), is_its)}, op->schema());
    if (!kernel.fits_row()) continue;
    m.add_boxed(full.overload_name.empty() ? name : name + "." + full.overload_name, kernel,
                {.host_scalars = true});
  }
}

}  // namespace gpuops::ops::elementwise
