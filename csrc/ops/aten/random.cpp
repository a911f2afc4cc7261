// ATen's random ops and dropout. A call that torch would refuse is declined.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>

#include <numbers>

#include "device/generator.h"
#include "device/registration.h"
#include "ops/aten/elementwise/op.h"
#include "ops/dtypes.h"
#include "shaders/random/draw.comp"

namespace gpuops::ops::random {
namespace {

namespace shader = shaders::random;
using device::decline_if;
using Generator = std::optional<at::Generator>;

Tensor& draw(Tensor& self, uint32_t distribution, shader::Parameters parameters,
             const Generator& generator) {
  at::assert_no_internal_overlap(self);
  const device::Philox philox = device::reserve_philox(generator, self.device());
  if (self.numel() == 0) return self;
  // In the order of the elements, so that a layout changes no draw.
  const bool direct =
      self.is_contiguous() && reinterpret_cast<uintptr_t>(self.const_data_ptr()) % 16 == 0;
  const Tensor target = direct ? self : at::empty(self.sizes(), self.options());

  runtime::Launch launch(self.device());
  parameters.result = launch.dense(runtime::write(target));
  parameters.count = self.numel();
  parameters.seed = philox.seed;
  parameters.offset = philox.offset;
  const uint32_t threads = workgroup_size(launch.device(), 256);
  launch.dispatch(shader::draw({.THREADS = threads,
                                .TYPE = shader_type(self.scalar_type()),
                                .DISTRIBUTION = distribution}),
                  parameters, ceil_div(self.numel(), int64_t{4} * threads));
  launch.finish();
  return direct ? self : self.copy_(target);
}

Tensor& draw_reals(Tensor& self, uint32_t distribution, double a, double b,
                   const Generator& generator) {
  decline_if(distribution != shader::BERNOULLI && !self.is_floating_point());
  return draw(self, distribution, {.a = static_cast<float>(a), .b = static_cast<float>(b)},
              generator);
}

Tensor& uniform(Tensor& self, double from, double to, const Generator& generator) {
  const double most = self.dtype() == at::kHalf ? 65504 : 0x1.FEp127;
  decline_if(!(from <= to && to - from <= most && std::max(-from, to) <= most));
  return draw_reals(self, shader::UNIFORM, from, to, generator);
}

Tensor& normal(Tensor& self, double mean, double deviation, const Generator& generator) {
  decline_if(!(deviation >= 0));
  return draw_reals(self, shader::NORMAL, mean, deviation, generator);
}

Tensor& exponential(Tensor& self, double rate, const Generator& generator) {
  decline_if(!(rate > 0));
  return draw_reals(self, shader::EXPONENTIAL, rate, 0, generator);
}

Tensor& bernoulli(Tensor& self, double probability, const Generator& generator) {
  decline_if(!(probability >= 0 && probability <= 1));
  return draw_reals(self, shader::BERNOULLI, probability, 0, generator);
}

Tensor floats_like(const Tensor& self) {
  return at::empty(self.sizes(), self.options().dtype(at::kFloat));
}

Tensor& bernoulli_of_each(Tensor& self, const Tensor& probabilities, const Generator& generator) {
  decline_if(!probabilities.is_floating_point() ||
             !at::is_expandable_to(probabilities.sizes(), self.sizes()));
  const Tensor p = probabilities.to(self.device(), at::kFloat);
  at::_assert_async(p.clamp(0, 1).eq(p).all(), "bernoulli: expected probabilities from 0 to 1");
  return self.copy_(floats_like(self).uniform_(0, 1, generator).lt(p));
}

Tensor& log_normal(Tensor& self, double mean, double deviation, const Generator& generator) {
  decline_if(!(deviation > 0) || !self.is_floating_point());
  return self.copy_(floats_like(self).normal_(mean, deviation, generator).exp_());
}

Tensor& cauchy(Tensor& self, double median, double scale, const Generator& generator) {
  decline_if(!(scale > 0) || !self.is_floating_point());
  const Tensor angles =
      floats_like(self).uniform_(-std::numbers::pi / 2, std::numbers::pi / 2, generator);
  return self.copy_(angles.tan_().mul_(scale).add_(median));
}

Tensor& geometric(Tensor& self, double probability, const Generator& generator) {
  decline_if(!(probability > 0 && probability < 1));
  return self.copy_(floats_like(self).exponential_(-std::log1p(-probability), generator).ceil_());
}

Tensor normal_around(const Tensor& means, double deviation, const Generator& generator) {
  return at::empty(means.sizes(), means.options()).normal_(0, deviation, generator).add_(means);
}

Tensor normal_of_spreads(double mean, const Tensor& deviations, const Generator& generator) {
  at::_assert_async(deviations.ge(0).all(), "normal expects all elements of std >= 0.0");
  return at::empty(deviations.sizes(), deviations.options())
      .normal_(0, 1, generator)
      .mul_(deviations)
      .add_(mean);
}

Tensor normal_of_each(const Tensor& means, const Tensor& deviations, const Generator& generator) {
  const Tensor spreads = deviations.expand(at::infer_size(means.sizes(), deviations.sizes()));
  return normal_of_spreads(0, spreads, generator).add_(means).to(means.dtype());
}

// The least and the greatest of the consecutive integers that a dtype holds.
std::pair<int64_t, int64_t> integers_of(at::ScalarType type) {
  if (type == at::kBool || type == at::kByte) return {0, type == at::kBool ? 1 : 255};
  if (at::isFloatingType(type)) {
    const int64_t most = int64_t{1} << (type == at::kFloat ? 24 : type == at::kHalf ? 11 : 8);
    return {-most, most};
  }
  const int64_t most = INT64_MAX >> (64 - 8 * c10::elementSize(type));
  return {-most - 1, most};
}

Tensor& integers_from(Tensor& self, int64_t from, std::optional<int64_t> to,
                      const Generator& generator) {
  const auto [least, most] = integers_of(self.scalar_type());
  decline_if(to && *to <= from);
  const int64_t last = to ? *to - 1 : most;
  decline_if(from < least || last > most || from > last);
  const uint64_t range = static_cast<uint64_t>(last) - static_cast<uint64_t>(from) + 1;
  return draw(self, shader::INTEGERS, {.least = from, .range = range}, generator);
}

Tensor& integers_below(Tensor& self, int64_t to, const Generator& generator) {
  return integers_from(self, 0, to, generator);
}

Tensor& integers(Tensor& self, const Generator& generator) {
  return integers_from(self, 0, std::nullopt, generator);
}

std::tuple<Tensor, Tensor> dropout(const Tensor& input, double probability,
                                   std::optional<bool> training) {
  const at::TensorOptions of_mask = input.options().dtype(at::kBool);
  if (training == false) return {input.clone(), at::ones_like(input, of_mask)};
  Tensor mask = at::empty_like(input, of_mask);
  bernoulli(mask, 1 - probability, std::nullopt);
  const at::Scalar scale = probability == 1 ? 0 : 1 / (1 - probability);
  return {elementwise::apply(elementwise::shader::SCALED_PRODUCT, elementwise::kReals, {},
                             {input, mask, scale}),
          mask};
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("uniform_", &uniform);
  m.add("normal_", &normal);
  m.add("exponential_", &exponential);
  m.add("log_normal_", &log_normal);
  m.add("cauchy_", &cauchy);
  m.add("geometric_", &geometric);
  m.add("bernoulli_.float", &bernoulli);
  m.add("bernoulli_.Tensor", &bernoulli_of_each, {.host_tensors = true});
  m.add("normal.Tensor_float", &normal_around);
  m.derive("normal.Tensor_float", {"normal.Tensor_float_out"});
  m.add("normal.float_Tensor", &normal_of_spreads);
  m.derive("normal.float_Tensor", {"normal.float_Tensor_out"});
  m.add("normal.Tensor_Tensor", &normal_of_each);
  m.derive("normal.Tensor_Tensor", {"normal.Tensor_Tensor_out"});
  m.add("random_.from", &integers_from);
  m.add("random_.to", &integers_below);
  m.add("random_", &integers);
  m.add("native_dropout", &dropout);
}

}  // namespace gpuops::ops::random
