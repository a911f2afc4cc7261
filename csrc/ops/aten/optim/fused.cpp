// torch's fused optimizers, and GradScaler's two ops. As on the CPU, they move no version counters
// of the tensors in their lists.
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <cmath>

#include "device/registration.h"
#include "ops/aten/optim/table.h"

namespace gpuops::ops::optim {
namespace {

using at::TensorList;

// A tensor of one element where kernels can read it as float32. It may be undefined.
Tensor single_float(const char* name, const Tensor& tensor, c10::Device device) {
  if (!tensor.defined()) return tensor;
  TORCH_CHECK(tensor.numel() == 1, name, " must have one element, got shape ", tensor.sizes());
  const bool usable = tensor.device() == device && tensor.scalar_type() == at::kFloat;
  return usable ? tensor : tensor.to(device, at::kFloat);
}

void check_single(const char* name, const Tensor& tensor, at::ScalarType dtype) {
  TORCH_CHECK(tensor.numel() == 1 && tensor.scalar_type() == dtype, name,
              " must be one element of ", dtype, ", got ", tensor.scalar_type(), " of shape ",
              tensor.sizes());
}

// The lists of an op that has no loop of torch's to fall back on. Where the table cannot take a
// row's tensors as they are, because of gaps, other orders or mixed dtypes, it works on copies.
class Lists {
 public:
  // `by_slot` has an empty list for each slot that is not used.
  Lists(const std::array<TensorList, shader::SLOTS>& by_slot, Work work)
      : work_(work), rows_(by_slot[0].size()) {
    for (uint32_t slot = 0; slot < shader::SLOTS; ++slot) {
      if (!is_used(slot) && by_slot[slot].empty()) continue;
      TORCH_CHECK(by_slot[slot].size() == rows_.size(),
                  "Tensor lists must have the same number of tensors, got ", rows_.size(), " and ",
                  by_slot[slot].size());
      for (size_t i = 0; i < rows_.size(); ++i) {
        rows_[i].tensors[slot] = &by_slot[slot][i];
        if (is_used(slot)) check(by_slot[slot][i], by_slot[0][i]);
        if (slot == shader::STEP) check_single("a step", by_slot[slot][i], at::kFloat);
        TORCH_CHECK(by_slot[slot][i].is_privateuseone(),
                    "Expected all tensors to be on the same device, but found one on ",
                    by_slot[slot][i].device());
      }
    }
  }

  // Calls `body` for each page, with the launch that it belongs to.
  void run(c10::function_ref<void(runtime::Launch&, const Page&)> body) {
    const at::AutoDispatchBelowADInplaceOrView no_versions;
    const auto odd =
        std::ranges::stable_partition(rows_, [&](const Row& row) { return fits(row); });
    c10::ArrayRef<Row> together(rows_.data(), rows_.size() - odd.size());
    // A parameter that is listed twice takes two steps.
    if (depend_on_each_other(together, work_)) together = {};
    if (!together.empty()) launch(together, body);
    for (const Row& row : c10::ArrayRef(rows_).slice(together.size())) {
      fits(row) ? launch(row, body) : launch_on_copies(row, body);
    }
  }

 private:
  using Body = c10::function_ref<void(runtime::Launch&, const Page&)>;

  bool is_used(uint32_t slot) const { return ((work_.reads | work_.writes) & bit(slot)) != 0; }

  static void check(const Tensor& tensor, const Tensor& first) {
    TORCH_CHECK(tensor.is_floating_point(), "expected floating tensors, got ",
                tensor.scalar_type());
    TORCH_CHECK(tensor.sizes() == first.sizes(),
                "corresponding tensors must have the same shape, got ", first.sizes(), " and ",
                tensor.sizes());
  }

  bool fits(const Row& row) const {
    for (uint32_t slot = 1; slot < shader::SLOTS; ++slot) {
      if (is_used(slot) && !are_alike(*row.tensors[0], *row.tensors[slot])) return false;
    }
    return is_tabular(*row.tensors[0]);
  }

  void launch(c10::ArrayRef<Row> rows, Body body) const {
    runtime::Launch launch(rows.front().tensors[0]->device());
    for_each_page(launch, rows, work_, [&](const Page& page) { body(launch, page); });
    launch.finish();
  }

  void launch_on_copies(const Row& row, Body body) const {
    std::array<Tensor, shader::SLOTS> copies;
    Row copied = row;
    for (uint32_t slot = 0; slot < shader::SLOTS; ++slot) {
      if (!is_used(slot)) continue;
      if ((work_.writes & bit(slot)) != 0) at::assert_no_internal_overlap(*row.tensors[slot]);
      copies[slot] = row.tensors[slot]->to(at::kFloat, false, true, at::MemoryFormat::Contiguous);
      copied.tensors[slot] = &copies[slot];
    }
    launch(copied, body);
    for (uint32_t slot = 0; slot < shader::SLOTS; ++slot) {
      if ((work_.writes & bit(slot)) != 0) row.tensors[slot]->copy_(copies[slot]);
    }
  }

  Work work_;
  std::vector<Row> rows_;
};

// A learning rate, which is a number or a tensor.
struct Rate {
  explicit Rate(double number) : value(static_cast<float>(number)) {}
  explicit Rate(const Tensor& given)
      : value(given.is_cpu() ? given.item<float>() : 0),
        tensor(given.is_cpu() ? Tensor() : given) {}

  float value;
  Tensor tensor;
};

// `states` are the slots that the optimizer keeps.
void step(uint32_t operation, uint32_t states, const std::array<TensorList, shader::SLOTS>& lists,
          const Rate& rate, const OptionalTensor& gradient_scale,
          const OptionalTensor& found_infinity, shader::StepParameters parameters) {
  if (lists[shader::PARAMETER].empty()) return;
  const c10::Device device = lists[shader::PARAMETER].front().device();
  const Tensor rate_tensor = single_float("lr", rate.tensor, device);
  const Tensor scale = single_float("grad_scale", or_undefined(gradient_scale), device);
  const Tensor found = single_float("found_inf", or_undefined(found_infinity), device);
  const uint32_t updated = bit(shader::PARAMETER) | states;
  const Work work{.operation = operation,
                  .reads = updated | bit(shader::GRADIENT),
                  .writes = updated | (scale.defined() ? bit(shader::GRADIENT) : 0)};
  parameters.rate = rate.value;
  Lists(lists, work).run([&](runtime::Launch& launch, const Page& page) {
    parameters.rate_tensor = address_of(launch, rate_tensor);
    parameters.gradient_scale = address_of(launch, scale);
    parameters.found_infinity = address_of(launch, found);
    page.dispatch(shader::fused_step(page.constants()), parameters);
  });
}

template <bool kDecoupled, class GivenRate>
void adam(TensorList parameters, TensorList gradients, TensorList momenta, TensorList variances,
          TensorList most_variances, TensorList steps, GivenRate rate, double beta1, double beta2,
          double weight_decay, double epsilon, bool amsgrad, bool maximize,
          const OptionalTensor& gradient_scale, const OptionalTensor& found_infinity) {
  TORCH_CHECK(steps.size() == parameters.size(), "expected a step for each of ", parameters.size(),
              " parameters, got ", steps.size());
  const uint32_t states =
      bit(shader::MOMENTUM) | bit(shader::VARIANCE) | (amsgrad ? bit(shader::MOST_VARIANCE) : 0);
  step(shader::ADAM, states,
       {parameters, gradients, momenta, variances, amsgrad ? most_variances : TensorList(), steps},
       Rate(rate), gradient_scale, found_infinity,
       {.sign = maximize ? -1.0F : 1.0F,
        .gradient_decay = static_cast<float>(kDecoupled ? 0 : weight_decay),
        .parameter_decay = static_cast<float>(kDecoupled ? weight_decay : 0),
        .momentum_share = static_cast<float>(1 - beta1),
        .beta2 = static_cast<float>(beta2),
        .variance_share = static_cast<float>(1 - beta2),
        .log_beta1 = static_cast<float>(std::log(beta1)),
        .log_beta2 = static_cast<float>(std::log(beta2)),
        .epsilon = static_cast<float>(epsilon)});
}

template <class GivenRate>
void sgd(TensorList parameters, TensorList gradients, TensorList momenta, double weight_decay,
         double momentum, GivenRate rate, double dampening, bool nesterov, bool maximize,
         bool first_step, const OptionalTensor& gradient_scale,
         const OptionalTensor& found_infinity) {
  TORCH_CHECK(momentum != 0 || momenta.empty(), "momentum buffers need a momentum other than 0");
  step(shader::SGD, momentum != 0 ? bit(shader::MOMENTUM) : 0, {parameters, gradients, momenta},
       Rate(rate), gradient_scale, found_infinity,
       {.sign = maximize ? -1.0F : 1.0F,
        .gradient_decay = static_cast<float>(weight_decay),
        .momentum_share = static_cast<float>(1 - dampening),
        .momentum = static_cast<float>(momentum),
        .nesterov = nesterov ? 1U : 0U,
        .first_step = first_step ? 1U : 0U});
}

void unscale(TensorList gradients, Tensor& found_infinity, const Tensor& inverse_scale) {
  check_single("found_inf", found_infinity, at::kFloat);
  check_single("inv_scale", inverse_scale, at::kFloat);
  const Work work{.operation = shader::UNSCALE,
                  .reads = bit(shader::FIRST_INPUT),
                  .writes = bit(shader::RESULT)};
  Lists({gradients, gradients}, work).run([&](runtime::Launch& launch, const Page& page) {
    auto kernel = shader::foreach (page.constants());
    kernel.SCALAR_TYPE = FLOAT32;
    page.dispatch(kernel,
                  shader::ForeachParameters{.scalar = address_of(launch, inverse_scale),
                                            .flag = address_of(launch, found_infinity, true)});
  });
}

Tensor& update_scale(Tensor& scale, Tensor& good_steps, const Tensor& found_infinity, double growth,
                     double backoff, int64_t interval) {
  check_single("current_scale", scale, at::kFloat);
  check_single("growth_tracker", good_steps, at::kInt);
  check_single("found_inf", found_infinity, at::kFloat);
  runtime::Launch launch(scale.device());
  launch.dispatch(shader::update_loss_scale({}),
                  {.scale = address_of(launch, scale, true),
                   .good_steps = address_of(launch, good_steps, true),
                   .found_infinity = address_of(launch, found_infinity),
                   .growth = static_cast<float>(growth),
                   .backoff = static_cast<float>(backoff),
                   .interval = static_cast<int>(std::clamp<int64_t>(interval, 0, INT32_MAX))},
                  1);
  launch.finish();
  return scale;
}

}  // namespace

DEVICE_KERNELS(m) {
  // The learning rate may be on the CPU.
  const device::Takes takes{.host_scalars = true, .host_tensors = true};
  m.add("_fused_adam_", &adam<false, double>);
  m.add("_fused_adam_.tensor_lr", &adam<false, const Tensor&>, takes);
  m.add("_fused_adamw_", &adam<true, double>);
  m.add("_fused_adamw_.tensor_lr", &adam<true, const Tensor&>, takes);
  m.add("_fused_sgd_", &sgd<double>);
  m.add("_fused_sgd_.tensor_lr", &sgd<const Tensor&>, takes);
  m.add("_amp_foreach_non_finite_check_and_unscale_", &unscale);
  m.add("_amp_update_scale_", &update_scale);
}

}  // namespace gpuops::ops::optim
