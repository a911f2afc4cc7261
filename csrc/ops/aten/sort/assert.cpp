// _assert_async, which raises at the next read.
#include <set>

#include "device/registration.h"
#include "ops/aten/sort/op.h"

namespace gpuops::ops::sort {
namespace {

constexpr const char* kGeneral = "_assert_async: expected a nonzero value, but got zero";
// Each message keeps one of the device's few fault slots for ever.
constexpr size_t kMostMessages = 32;

const char* lasting(std::string message) {
  static std::mutex mutex;
  static auto* const messages = new std::set<std::string>;
  // A fault's message would take these braces for the place of an index.
  for (size_t at = 0; (at = message.find("{}", at)) != std::string::npos;) {
    message.insert(at + 1, " ");
  }
  const std::scoped_lock lock(mutex);
  if (messages->size() >= kMostMessages && !messages->contains(message)) return kGeneral;
  return messages->insert(std::move(message)).first->c_str();
}

void assert_with(const Tensor& self, std::string_view message) {
  TORCH_CHECK(self.numel() == 1, "Boolean value of Tensor with ",
              self.numel() == 0 ? "no values" : "more than one value", " is ambiguous");
  assert_nonzero(self.squeeze(), message.empty() ? kGeneral : lasting(std::string(message)));
}

void assert_async(const Tensor& self) {
  assert_with(self, {});
}

}  // namespace

DEVICE_KERNELS(m) {
  m.add("_assert_async", &assert_async);
  m.add("_assert_async.msg", &assert_with);
}

}  // namespace gpuops::ops::sort
