#include "device/generator.h"

#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <cstring>
#include <map>

#include "device/device.h"
#include "runtime/graph.h"

namespace gpuops::device {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::Device device, uint64_t seed = c10::default_rng_seed_val)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state_{.seed = seed, .offset = 0} {}

  void set_current_seed(uint64_t seed) override {
    runtime::refuse_during_capture("Seeding a generator");
    state_ = {.seed = seed, .offset = 0};
  }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "set_state: expected the ", sizeof state_,
                " bytes of a vulkan generator's state, got ", state.numel());
    std::memcpy(&state_, state.data(), sizeof state_);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof state_}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof state_);
    return state.getIntrusivePtr();
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device());
    copy->state_ = state_;
    return copy;
  }

  Philox state_;
};

}  // namespace

at::Generator new_generator(c10::Device device) {
  return at::make_generator<Generator>(resolved(device));
}

const at::Generator& default_generator(c10::Device device) {
  static std::mutex mutex;
  static auto* const generators = new std::map<c10::DeviceIndex, at::Generator>;
  const std::scoped_lock lock(mutex);
  at::Generator& generator = (*generators)[resolved(device).index()];
  if (!generator.defined()) {
    // Not by `seed`, which a capture refuses.
    generator =
        at::make_generator<Generator>(resolved(device), c10::detail::getNonDeterministicRandom());
  }
  return generator;
}

Philox reserve_philox(const std::optional<at::Generator>& generator, c10::Device device) {
  at::Generator chosen = generator && generator->defined() ? *generator : default_generator(device);
  TORCH_CHECK(chosen.device().type() == kType, "Expected a 'vulkan' device type for generator but ",
              "found '", chosen.device().type(), "'; make one with torch.Generator('vulkan')");
  const std::scoped_lock lock(chosen.mutex());
  if (runtime::Graph* graph = runtime::Graph::capturing()) graph->note_draw(chosen);
  const Philox philox{.seed = chosen.current_seed(), .offset = chosen.get_offset()};
  chosen.set_offset(philox.offset + 1);
  return philox;
}

TORCH_LIBRARY_FRAGMENT(gpuops, m) {
  // The Python module cannot return one of torch's objects, but an op can.
  m.def("_default_generator(int index) -> Generator?", [](int64_t index) {
    return default_generator({kType, static_cast<c10::DeviceIndex>(index)});
  });
}

}  // namespace gpuops::device
