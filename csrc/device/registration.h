// Registers ATen kernels for the device, once `import gpuops.device` asks for it:
//
//   DEVICE_KERNELS(m) {
//     m.add("cumsum", &cumsum);
//     m.derive("cumsum", {"cumsum.out", "cumsum_"});
//   }
//
// A kernel takes its schema's arguments, with int64_t and IntArrayRef for the symbolic types.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace gpuops::device {

// Hands the present call to the CPU fallback. The kernel must not have written anything yet.
[[noreturn]] void decline();
inline void decline_if(bool condition) {
  if (condition) decline();
}

// Whether kernels compute in it: the three floating types, bool, uint8 and the signed integers.
bool has_kernels(at::ScalarType type);

// Which tensors reach a kernel. A dtype that it does not take sends the call to the fallback, and
// a device that it does not take raises.
struct Takes {
  bool any_dtype = false;
  bool host_scalars = false;  // CPU tensors with no dimensions, of any real dtype
  bool host_tensors = false;  // all CPU tensors
};

class Kernels {
 public:
  using Boxed = std::function<void(const c10::OperatorHandle& op, torch::jit::Stack& stack)>;
  using Names = std::initializer_list<const char*>;

  // `name` is like "add.Tensor".
  template <class Result, class... Parameters>
  void add(const char* name, Result (*kernel)(Parameters...), Takes takes = {}) {
    add_boxed(name, boxed(kernel), takes);
  }
  // For the calls of an op that its kernel, added before or after, does not take for their dtypes.
  template <class Result, class... Parameters>
  void add_for_other_dtypes(const char* name, Result (*kernel)(Parameters...)) {
    for_other_dtypes_[name] = boxed(kernel);
  }
  // The kernel replaces the arguments on the stack with the results, as its last step.
  void add_boxed(const std::string& name, Boxed kernel, Takes takes = {});

  // Gives the other forms of the op `from`, which has been added. If that is functional, its
  // `out=` and in-place forms copy its results. If it is in-place, its functional and `out=` forms
  // run it on a copy of their first argument.
  void derive(const char* from, Names forms);

  // For a kernel that needs no screening and no fallback.
  torch::Library& library() { return library_for(c10::DispatchKey::PrivateUse1); }
  // For another dispatch key, such as AutogradPrivateUse1. "_" is the namespace of fallbacks.
  torch::Library& library_for(c10::DispatchKey key, const char* space = "aten");

  static bool defer(void (*add_kernels)(Kernels&)) noexcept;
  static void register_all();

 private:
  template <class Result, class... Parameters>
  static Boxed boxed(Result (*kernel)(Parameters...)) {
    return boxed(c10::KernelFunction::makeFromUnboxedRuntimeFunction(kernel),
                 sizeof...(Parameters));
  }
  static Boxed boxed(c10::KernelFunction kernel, size_t parameters);

  std::map<std::pair<c10::DispatchKey, std::string>, torch::Library> libraries_;
  std::map<std::string, std::pair<Boxed, Takes>> added_;
  std::map<std::string, Boxed> for_other_dtypes_;
};

// Visits the defined tensors in a tensor or list argument.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  }
}

}  // namespace gpuops::device

// At most one in a file.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name to declare
#define DEVICE_KERNELS(m)                                                                       \
  namespace {                                                                                   \
  struct DeviceKernels {                                                                        \
    static void add(::gpuops::device::Kernels& m);                                              \
  };                                                                                            \
  [[maybe_unused]] const bool deferred = ::gpuops::device::Kernels::defer(&DeviceKernels::add); \
  }                                                                                             \
  void DeviceKernels::add(::gpuops::device::Kernels& m)
// NOLINTEND(bugprone-macro-parentheses)
