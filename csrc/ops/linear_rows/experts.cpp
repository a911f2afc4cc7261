// Multiplies a few tokens by the experts that they have chosen, whose weights are read where they
// lie, once for each choice.
#include <ATen/ops/empty.h>

#include "ops/linear_rows/linear.h"
#include "ops/product/packed.h"
#include "ops/registration.h"

namespace gpuops::ops::linear_rows {
namespace {

constexpr const char* kOp = "_chosen_linear";

struct Problem {
  Tensor x;
  std::optional<product::Packed> packed;
  Tensor floats;
  int64_t experts;
  Tensor choices;
  Tensor shares;
};

void launch_chosen(const Problem& problem, const Tensor& result, bool may_quantize_x) {
  const auto& [x, packed, floats, experts, choices, shares] = problem;
  const bool sums = shares.defined();
  const int64_t each = choices.size(1);
  const int64_t n = result.size(1);
  const int64_t depth = sums ? each * x.size(1) : x.size(1);
  runtime::Launch launch(x.device(), runtime::Overlap::WhenDisjoint);
  const Shape shape{float_type(x), 1, n, depth, packed ? packed->packing : product::Packing(),
                    may_quantize_x};
  Kernel kernel = plan(launch.device(), shape, arithmetic_for(launch.device(), shape));
  kernel.CHOICES = each;
  kernel.SHARE_TYPE = float_type(shares);
  const Weight weight =
      packed ? packed->bind(launch)
             : Weight{.codes = launch.dense(runtime::read(floats)), .columns = u32(x.size(1))};
  TORCH_CHECK(weight.codes % 16 == 0, kOp,
              ": expected the weight to start at a multiple of 16 bytes");
  const auto multiply_tokens = [&](runtime::Chunk tokens) {
    const auto bind = [&](const runtime::View& view, int64_t rows) {
      return launch.dense(view.narrow(0, tokens.first * rows, tokens.count * rows));
    };
    Linear linear(launch.device(), kernel,
                  {.part = {.codes = weight.codes,
                            .terms = {weight.terms[0], weight.terms[1]},
                            .result = bind(runtime::write(result), sums ? 1 : each),
                            .n = u32(n),
                            .result_row = u32(n),
                            .result_column = 1},
                   .a = bind(runtime::read(x), sums ? each : 1),
                   .choices = bind(runtime::read(choices), 1),
                   .m = u32(tokens.count * (sums ? 1 : each)),
                   .k = u32(x.size(1)),
                   .a_row = u32(depth),
                   .line = weight.columns,
                   .experts = u32(experts),
                   .expert_rows = u32(n),
                   .alpha = 1});
    if (sums) linear.extras.shares = bind(runtime::read(shares), 1);
    linear.dispatch(launch, runtime::Order::AfterEarlier);
  };
  launch.for_chunks(choices.size(0), {}, multiply_tokens,
                    {.flops = flops_for(choices.numel(), n, x.size(1))});
  launch.finish();
}

// `weight` has the experts' rows one after another, and a float one the format "". `choices` are
// [tokens, each], and are clamped to the experts. Without `shares`, `x` has a row for each token
// and the result one for each choice. With them it is the other way round, and they weigh the sum.
template <bool kMeta>
Tensor chosen_linear(const Tensor& x, at::TensorList weight, std::string_view format,
                     int64_t experts, const Tensor& choices, const OptionalTensor& shares,
                     bool may_quantize_x) {
  const Checker check(kOp, "x", x);
  check.floating("x", x);
  check.dtype("choices", choices, at::kLong);
  TORCH_CHECK(x.dim() == 2 && choices.dim() == 2 && !weight.empty(), kOp,
              ": expected a weight, and x and choices to be matrices, got ", x.sym_sizes(), " and ",
              choices.sym_sizes());
  const c10::SymInt tokens = choices.sym_size(0);
  const c10::SymInt columns = x.sym_size(1);
  Problem problem{
      .x = x, .experts = experts, .choices = choices, .shares = shares.value_or(Tensor())};
  if (format.empty()) {
    problem.floats = weight[0];
    check.dtype("weight", weight[0], x.scalar_type());
    check.shape("weight", weight[0], {weight[0].sym_size(0), columns});
  } else {
    problem.packed = product::Format::named(format).describe(check, weight, columns);
  }
  const c10::SymInt rows = (problem.packed ? problem.packed->terms[0] : weight[0]).sym_size(0);
  TORCH_CHECK(
      experts > 0 && rows > 0 && rows % experts == 0 && columns > 0 && choices.sym_size(1) > 0, kOp,
      ": expected choices among ", experts, " equal matrices, got ", rows, " rows");
  const int64_t unit = shares || format.empty() ? 32 : 1;
  TORCH_CHECK(columns % unit == 0, kOp, ": expected a multiple of ", unit, " columns, got ",
              columns);
  check.shape("x", x, {shares ? choices.sym_numel() : tokens, columns});
  if (shares) {
    check.floating("shares", *shares);
    check.shape("shares", *shares, choices.sym_sizes());
  }
  Tensor result =
      at::empty_symint({shares ? tokens : choices.sym_numel(), rows / experts}, x.options());
  if (kMeta || result.numel() == 0) return result;
  check.dimension("rows", rows.expect_int());
  if (problem.packed) problem.packed = problem.packed->aligned();
  launch_chosen(problem, result, may_quantize_x);
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  m.def(
      "_chosen_linear(Tensor x, Tensor[] weight, str format, int experts, Tensor choices, "
      "Tensor? shares=None, bool may_quantize_x=False) -> Tensor");
  implement<&chosen_linear<false>, &chosen_linear<true>>(m, kOp);
}

}  // namespace gpuops::ops::linear_rows
