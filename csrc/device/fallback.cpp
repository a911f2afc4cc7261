#include "device/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_copy_from_and_resize.h>

#include <cstring>
#include <set>

#include "device/allocator.h"
#include "device/device.h"
#include "device/generator.h"
#include "device/registration.h"
#include "runtime/graph.h"

namespace gpuops::device {
namespace {

std::mutex counts_mutex;

std::map<std::string, int64_t>& counts() {
  static auto* const instance = new std::map<std::string, int64_t>;
  return *instance;
}

bool is_forbidden() {
  const char* text = std::getenv("GPUOPS_FALLBACK");
  const std::string_view setting = text != nullptr ? text : "";
  TORCH_CHECK(setting.empty() || setting == "warn" || setting == "error",
              "gpuops: expected GPUOPS_FALLBACK to be 'warn' or 'error', got '", setting, "'");
  return setting == "error";
}

// An op on the CPU needs a CPU generator. Seeding one from the device's keeps the op repeatable.
at::Generator cpu_generator(const c10::IValue& given, c10::Device device) {
  const Philox philox = reserve_philox(given.toOptional<at::Generator>(), device);
  // That generator keeps 32 bits of a seed.
  const uint64_t mixed = (philox.seed * 0x9E3779B97F4A7C15 + philox.offset) * 0xBF58476D1CE4E5B9;
  return at::detail::createCPUGenerator(mixed >> 32);
}

void call_as_for_cuda(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size()))
    for_each_tensor(argument, heed_origin);
  op.callBoxedForDispatchKey(c10::DispatchKey::CUDA, *stack);
  for (const c10::IValue& result : torch::jit::last(*stack, op.schema().returns().size()))
    for_each_tensor(result, note_origin);
}

// An argument that its op should only read. Some write one all the same, as batch norm does its
// running statistics, and torch's fallback would drop that.
struct Unmarked {
  explicit Unmarked(const at::Tensor& tensor)
      : on_device(tensor), before(tensor.cpu()), given(before.clone()) {}

  void copy_back_if_written() const {
    const bool is_same =
        given.sizes() == before.sizes() &&
        std::memcmp(given.const_data_ptr(), before.const_data_ptr(), before.nbytes()) == 0;
    if (before.numel() > 0 && !is_same) at::_copy_from_and_resize(given, on_device);
  }

  at::Tensor on_device;
  at::Tensor before;
  at::Tensor given;
};

// torch's fallback follows the first argument, which may be a number on the CPU.
void move_new_results(const c10::FunctionSchema& schema, torch::jit::Stack& stack,
                      c10::Device device) {
  const auto moved = [&](const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_cpu() ? tensor.to(device) : tensor;
  };
  const auto& returns = schema.returns();
  for (size_t i = 0; i < returns.size(); ++i) {
    c10::IValue& result = stack[stack.size() - returns.size() + i];
    if (returns[i].alias_info() != nullptr) continue;
    if (result.isTensor()) result = moved(result.toTensor());
    if (result.isTensorList()) result = c10::fmap(result.toTensorVector(), moved);
  }
}

}  // namespace

void fall_back_by(const std::string& name, const std::string& dtypes,
                  c10::function_ref<void()> work) {
  const std::string lack =
      c10::str("gpuops: ", name, " has no Vulkan kernel for this call (", dtypes, ")");
  runtime::refuse_during_capture(lack + ", so it");
  TORCH_CHECK_NOT_IMPLEMENTED(!is_forbidden(), lack,
                              ", and GPUOPS_FALLBACK=error forbids running it on the CPU");
  work();  // first, since kernels leave it to the CPU to explain what is wrong with a bad call
  std::unique_lock lock(counts_mutex);
  if (++counts()[name] > 1) return;
  lock.unlock();
  TORCH_WARN(lack,
             ", so it runs on the CPU, which is slow. torch.vulkan.fallbacks() counts such calls.");
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  c10::IValue* values = &*(stack->end() - std::ssize(arguments));
  c10::Device device = current();
  std::set<std::string> dtypes;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(values[i], [&](const at::Tensor& tensor) {
      if (tensor.device().type() == kType) device = tensor.device();
      dtypes.emplace(c10::getDtypeNames(tensor.scalar_type()).first);
    });
  }
  fall_back_by(op.schema().name(), c10::Join(", ", dtypes), [&] {
    std::vector<Unmarked> unmarked;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].name() == "generator") values[i] = cpu_generator(values[i], device);
      if (values[i].isDevice()) device = values[i].toDevice();
      const bool is_on_device = values[i].isTensor() && values[i].toTensor().is_privateuseone();
      if (is_on_device && arguments[i].alias_info() == nullptr)
        values[i] = unmarked.emplace_back(values[i].toTensor()).given;
    }
    at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
    for (const Unmarked& argument : unmarked) argument.copy_back_if_written();
    move_new_results(op.schema(), *stack, device);
  });
}

std::map<std::string, int64_t> fallbacks() {
  const std::scoped_lock lock(counts_mutex);
  return counts();
}

DEVICE_KERNELS(m) {
  m.library_for(c10::DispatchKey::PrivateUse1, "_")
      .fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
  // gpuops' own ops never fall back. Their CUDA kernels take the tensors of any GPU.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("gpuops::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || !op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    m.library_for(c10::DispatchKey::PrivateUse1, "gpuops")
        .impl(c10::toString(name).c_str(),
              torch::CppFunction::makeFromBoxedFunction<&call_as_for_cuda>());
  }
  // torch's composites for these would raise, or would call a CPU kernel by another way.
  for (const char* name : {"mode", "mode.values"}) {
    m.library().impl(name, torch::CppFunction::makeFromBoxedFunction<&fall_back>());
  }
}

}  // namespace gpuops::device
