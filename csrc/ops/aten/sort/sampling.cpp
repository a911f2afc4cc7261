// multinomial and randperm.
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>

#include "device/registration.h"
#include "ops/aten/sort/op.h"

namespace gpuops::ops::sort {
namespace {

using Generator = std::optional<at::Generator>;

// As in torch, whose float32 indices stop being exact there.
constexpr int64_t kMostCategories = int64_t{1} << 24;

// The weights become integers that sum to about 2^40. Their running sums are exact, so a category
// of weight zero is never drawn.
Tensor draw_with_replacement(const Tensor& weights, int64_t samples, const Generator& generator) {
  const Tensor floats = weights.to(at::kFloat);
  const Tensor scaled = floats.div(floats.amax(-1, /*keepdim=*/true));
  const Tensor ends =
      scaled.div_(scaled.sum(-1, /*keepdim=*/true)).mul_(0x1p40).to(at::kLong).cumsum(-1);
  c10::DimVector sizes(weights.sizes());
  sizes.back() = samples;
  const Tensor draws = at::empty(sizes, ends.options()).random_(generator);
  Tensor result = at::empty(sizes, ends.options());
  // The clamps keep the result of a bad distribution in range until that is reported.
  launch_search(ends, draws.remainder_(ends.slice(-1, -1).clamp_min(1)), result,
                shader::FIRST_GREATER);
  return result.clamp_max_(weights.size(-1) - 1);
}

Tensor multinomial(const Tensor& self, int64_t samples, bool replacement,
                   const Generator& generator) {
  TORCH_CHECK(self.dim() == 1 || self.dim() == 2, "multinomial: prob_dist must be 1 or 2 dim");
  TORCH_CHECK(
      self.is_floating_point(),
      "multinomial only supports floating-point dtypes for input, got: ", self.scalar_type());
  TORCH_CHECK(samples > 0, "multinomial: cannot sample n_sample <= 0 samples");
  const int64_t categories = self.size(-1);
  TORCH_CHECK(categories > 0, "multinomial: there are no categories to sample");
  TORCH_CHECK(replacement || samples <= categories,
              "multinomial: cannot sample n_sample > prob_dist.size(-1) samples without "
              "replacement");
  TORCH_CHECK(categories <= kMostCategories,
              "multinomial: number of categories cannot exceed 2^24");
  if (self.numel() == 0) return at::empty({0, samples}, self.options().dtype(at::kLong));

  // The race also checks the distribution, for either way of drawing.
  const Tensor weights = self.contiguous();
  const auto [speeds, winners] =
      first_in_order(race_speeds(weights, device::reserve_philox(generator, self.device())),
                     self.dim() - 1, replacement ? 1 : samples, /*descending=*/true);
  assert_nonzero(speeds.select(-1, 0),
                 "invalid multinomial distribution (sum of probabilities <= 0)");
  return replacement && samples > 1 ? draw_with_replacement(weights, samples, generator) : winners;
}

// The largest count whose indices the type holds exactly.
int64_t most_permuted(at::ScalarType type) {
  switch (type) {
    case at::kBFloat16:
    case at::kByte:
      return 256 + int64_t{type == at::kBFloat16};
    case at::kHalf:
      return 2049;
    case at::kFloat:
      return (1 << 24) + 1;
    default:
      return int64_t{1} << std::min<size_t>(8 * c10::elementSize(type) - 1, 62);
  }
}

// Sorts 63-bit random keys, among which ties are too rare to matter.
Tensor randperm(int64_t count, const Generator& generator, const Tensor& out) {
  TORCH_CHECK(count >= 0, "randperm: n must be non-negative, got ", count);
  TORCH_CHECK(out.scalar_type() != at::kBool, "randperm: not implemented for bool");
  TORCH_CHECK(count <= most_permuted(out.scalar_type()), "randperm: n cannot be greater than ",
              most_permuted(out.scalar_type()), " for ", out.scalar_type());
  const Tensor keys = at::empty({count}, out.options().dtype(at::kLong)).random_(generator);
  const Tensor order = std::get<1>(first_in_order(keys, 0, count, false));
  at::native::resize_output(out, {count});
  return out.copy_(order);
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("multinomial", &multinomial);
  m.derive("multinomial", {"multinomial.out"});
  m.add("randperm.generator_out", &randperm);
}

}  // namespace gpuops::ops::sort
