// Runs the module from save_module.py forward and backward, with no Python in the process, and
// compares every result with LibTorch's own ops in float64.
#include <ATen/Context.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <cstdio>
#include <exception>

namespace {

using at::Tensor;

constexpr int64_t kBatch = 2;
constexpr int64_t kTokens = 5;
constexpr int64_t kWidth = 32;
constexpr int64_t kPosition = 3;

class Report {
 public:
  // The error is relative to the largest expected magnitude.
  void compare(const char* name, const Tensor& actual, const Tensor& expected, double allowed) {
    const auto error = actual.sub(expected).abs().max().div(expected.abs().max()).item<double>();
    const bool close = actual.sizes() == expected.sizes() && error <= allowed;
    std::printf("%s: %s (error %.1e)\n", name, close ? "ok" : "WRONG", error);
    passed_ = passed_ && close;
  }

  bool passed() const { return passed_; }

 private:
  bool passed_ = true;
};

Tensor float64_leaf(const Tensor& tensor) {
  return tensor.detach().to(at::kDouble).requires_grad_();
}

void check_loss(Report& report, const torch::jit::Module& head, const Tensor& hidden,
                const Tensor& labels, const Tensor& loss) {
  const Tensor weight = head.attr("weight").toTensor();
  const Tensor bias = head.attr("bias").toTensor();
  const Tensor hidden64 = float64_leaf(hidden);
  const Tensor weight64 = float64_leaf(weight);
  const Tensor bias64 = float64_leaf(bias);
  const Tensor logits = at::linear(hidden64, weight64, bias64);
  const Tensor expected = at::cross_entropy_loss(logits.flatten(0, 1), labels.flatten());
  expected.backward();
  report.compare("loss", loss, expected, 1e-6);
  report.compare("hidden.grad", hidden.grad(), hidden64.grad(), 1e-5);
  report.compare("weight.grad", weight.grad(), weight64.grad(), 1e-5);
  report.compare("bias.grad", bias.grad(), bias64.grad(), 1e-5);
}

void check_cache(Report& report, const Tensor& cache, const Tensor& hidden) {
  const Tensor expected = cache.new_zeros(cache.sizes(), at::kDouble);
  expected.narrow(1, kPosition, kTokens).flatten(2).copy_(hidden);
  report.compare("cache", cache, expected, 0);
}

void check_int8(Report& report, const Tensor& codes, const Tensor& scale, const Tensor& offset,
                const Tensor& hidden) {
  const Tensor rows = hidden.flatten(0, 1).to(at::kDouble);
  const Tensor step = rows.amax(1).sub(rows.amin(1)).div(255);
  const Tensor zero = rows.amin(1).add(step, 128);
  const Tensor unrounded = rows.sub(zero.unsqueeze(1)).div(step.unsqueeze(1));
  report.compare("scale", scale, step, 1e-6);
  report.compare("offset", offset, zero, 1e-5);
  // All the rows lie in the first tile. Rounding moves a code by half a step, of at most 128.
  report.compare("codes", codes[0][0].narrow(0, 0, rows.size(0)), unrounded, 0.501 / 128);
}

bool run(const char* path) {
  torch::jit::Module module = torch::jit::load(path);
  const auto head = module.attr("head").toModule();
  at::manual_seed(0);
  const Tensor hidden = at::randn({kBatch, kTokens, kWidth}).requires_grad_();
  const Tensor labels =
      at::randint(head.attr("bias").toTensor().size(0), {kBatch, kTokens}, at::kLong);

  const auto outputs = module.forward({hidden, labels, kPosition}).toTuple();
  const auto output = [&](size_t index) { return outputs->elements()[index].toTensor(); };
  output(0).backward();

  Report report;
  check_loss(report, head, hidden, labels, output(0));
  check_cache(report, module.attr("cache").toTensor(), hidden.detach());
  check_int8(report, output(1), output(2), output(3), hidden.detach());
  return report.passed();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: run_module module.pt\n", stderr);
    return 2;
  }
  try {
    return run(argv[1]) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
