#include "device/registration.h"

#include <ATen/native/Resize.h>

#include "device/allocator.h"
#include "device/device.h"
#include "device/fallback.h"
#include "runtime/storage.h"

namespace gpuops::device {
namespace {

using at::Tensor;
using torch::jit::Stack;

struct Declined : std::exception {};

std::vector<void (*)(Kernels&)>& deferred_blocks() {
  static std::vector<void (*)(Kernels&)> blocks;
  return blocks;
}

c10::OperatorHandle find_aten(const std::string& name) {
  const size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name.substr(0, dot)).c_str(),
                                                        overload.c_str());
}

// Raises for tensors that no kernel may see, and tells whether the kernel takes their dtypes.
bool screen(const c10::OperatorHandle& op, const Stack& stack, Takes takes) {
  std::optional<c10::Device> device;
  bool known_dtypes = true;
  for (const c10::IValue& value : torch::jit::last(stack, op.schema().arguments().size())) {
    for_each_tensor(value, [&](const Tensor& tensor) {
      if (tensor.is_cpu() && takes.host_scalars && tensor.dim() == 0) {
        known_dtypes = known_dtypes && !tensor.is_complex();
        return;
      }
      known_dtypes = known_dtypes && (takes.any_dtype || has_kernels(tensor.scalar_type()));
      if (tensor.is_cpu() && takes.host_tensors) return;
      TORCH_CHECK(tensor.device() == device.value_or(tensor.device()), op.schema().name(),
                  ": Expected all tensors to be on the same device, but found at least two "
                  "devices, ",
                  device.value_or(tensor.device()), " and ", tensor.device(), "!");
      device = tensor.device();
      TORCH_CHECK(runtime::lies_within_storage(tensor), op.schema().name(), ": a tensor of shape ",
                  tensor.sizes(), " reaches past its storage; was that freed or resized?");
      TORCH_CHECK(tensor.numel() <= runtime::kMaxElements, op.schema().name(),
                  ": expected a tensor of at most 2^40 elements, got shape ", tensor.sizes());
      heed_origin(tensor);
    });
  }
  // Only a generator or a device argument can have brought CPU tensors here.
  TORCH_CHECK(!device || device->type() == kType, op.schema().name(),
              ": expected tensors on the vulkan device, got one on ", device.value_or(c10::kCPU));
  return known_dtypes;
}

// A newer torch may give an op more arguments than its kernel has parameters. They come last but
// for `out`, and their defaults keep the old meaning.
void drop_new_arguments(const c10::FunctionSchema& schema, size_t parameters, Stack& values) {
  for (size_t i = values.size(); values.size() > parameters && i-- > 0;) {
    const c10::Argument& argument = schema.arguments()[i];
    if (argument.is_out()) continue;
    decline_if(!argument.default_value() || values[i].isTensor() ||
               values[i] != argument.default_value());
    values.erase(values.begin() + static_cast<ptrdiff_t>(i));
  }
}

class Screened final : public c10::OperatorKernel {
 public:
  Screened(Kernels::Boxed kernel, Takes takes, const Kernels::Boxed& for_other_dtypes)
      : kernel_(std::move(kernel)), takes_(takes), for_other_dtypes_(for_other_dtypes) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const Kernels::Boxed& kernel = screen(op, *stack, takes_) ? kernel_ : for_other_dtypes_;
    if (!kernel || !accepts(kernel, op, *stack)) fall_back(op, stack);
    for (const c10::IValue& result : torch::jit::last(*stack, op.schema().returns().size()))
      for_each_tensor(result, note_origin);
  }

 private:
  static bool accepts(const Kernels::Boxed& kernel, const c10::OperatorHandle& op, Stack& stack) {
    try {
      kernel(op, stack);
      return true;
    } catch (const Declined&) {
      return false;
    }
  }

  Kernels::Boxed kernel_;
  Takes takes_;
  const Kernels::Boxed& for_other_dtypes_;  // may be empty
};

// One form of an op, by way of another that has a kernel.
class Derived {
 public:
  Derived(c10::OperatorHandle from, Kernels::Boxed kernel)
      : from_(std::move(from)), kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, Stack& stack) const {
    const auto& arguments = op.schema().arguments();
    const auto values = torch::jit::last(stack, arguments.size());
    Stack inputs;
    std::vector<Tensor> targets;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::AliasInfo* alias = arguments[i].alias_info();
      if (!arguments[i].is_out()) inputs.push_back(values[i]);
      if (alias != nullptr && alias->isWrite()) targets.push_back(values[i].toTensor());
    }
    if (from_.schema().is_mutable()) inputs[0] = inputs[0].toTensor().clone();
    kernel_(from_, inputs);

    const bool resizable = arguments.back().is_out();
    for (size_t i = 0; i < targets.size(); ++i) {
      // Each op has its own rule for other dtypes, and its own error for other shapes.
      const Tensor& result = inputs[i].toTensor();
      decline_if(targets[i].scalar_type() != result.scalar_type() ||
                 (!resizable && targets[i].sizes() != result.sizes()));
    }
    for (size_t i = 0; i < targets.size(); ++i) {
      at::native::resize_output(targets[i], inputs[i].toTensor().sizes());
      inputs[i] = targets[i].copy_(inputs[i].toTensor());
    }
    torch::jit::drop(stack, arguments.size());
    stack.insert(stack.end(), inputs.begin(), inputs.begin() + std::ssize(op.schema().returns()));
  }

 private:
  c10::OperatorHandle from_;
  Kernels::Boxed kernel_;
};

}  // namespace

void decline() {
  throw Declined();
}

bool has_kernels(at::ScalarType type) {
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kLong ||
         type == at::kBool || type == at::kInt || type == at::kShort || type == at::kChar ||
         type == at::kByte;
}

torch::Library& Kernels::library_for(c10::DispatchKey key, const char* space) {
  return libraries_.try_emplace({key, space}, torch::Library::IMPL, space, key, __FILE__, __LINE__)
      .first->second;
}

void Kernels::add_boxed(const std::string& name, Boxed kernel, Takes takes) {
  find_aten(name);  // the library would accept a misspelling
  library().impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Screened>(
                                   kernel, takes, for_other_dtypes_[name])));
  added_[name] = {std::move(kernel), takes};
}

Kernels::Boxed Kernels::boxed(c10::KernelFunction kernel, size_t parameters) {
  return [kernel = std::move(kernel), parameters](const c10::OperatorHandle& op, Stack& stack) {
    // Unboxing moves from the stack, which the fallback may yet need.
    const size_t count = op.schema().arguments().size();
    Stack own(stack.end() - static_cast<ptrdiff_t>(count), stack.end());
    drop_new_arguments(op.schema(), parameters, own);
    kernel.callBoxed(op, {}, &own);
    torch::jit::drop(stack, count);
    std::ranges::move(own, std::back_inserter(stack));
  };
}

void Kernels::derive(const char* from, Names forms) {
  const auto [kernel, takes] = added_.at(from);
  for (const char* name : forms) add_boxed(name, Derived(find_aten(from), kernel), takes);
}

bool Kernels::defer(void (*add_kernels)(Kernels&)) noexcept {
  deferred_blocks().push_back(add_kernels);
  return true;
}

void Kernels::register_all() {
  // Never destroyed, since that would take the kernels away while threads may still call them.
  static auto* const kernels = new Kernels;
  for (const auto add_kernels : deferred_blocks()) add_kernels(*kernels);
}

}  // namespace gpuops::device
