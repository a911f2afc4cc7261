#include "runtime/host_reads.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace gpuops::runtime {
namespace {

thread_local HostReads* watching = nullptr;

std::string_view bytes_of(const c10::StorageImpl& storage) {
  return {static_cast<const char*>(storage.data()), storage.nbytes()};
}

}  // namespace

// A profiler's callback, since a dispatch mode would change which ops torch calls.
HostReads::HostReads() {
  const auto before = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    for (const c10::IValue& input : call.inputs()) {
      if (watching != nullptr) watching->note(call.name(), input, false);
    }
    return nullptr;
  };
  const auto after = [](const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    for (const c10::IValue& output : call.outputs()) {
      if (watching != nullptr) watching->note(call.name(), output, true);
    }
  };
  callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(before, after)
                                             .needsInputs(true)
                                             .needsOutputs(true)
                                             .scopes({at::RecordScope::FUNCTION}));
  watching = this;
}

HostReads::~HostReads() {
  if (watching == this) watching = nullptr;
}

void HostReads::stop() {
  watching = nullptr;
  if (callback_) at::removeCallback(*callback_);
  callback_.reset();
  std::erase_if(reads_, [](const auto& entry) { return entry.second.storage.expired(); });
  for (auto& [address, read] : reads_) {
    if (const auto storage = read.storage.lock(); storage && !read.bytes)
      read.bytes = bytes_of(*storage);
  }
}

void HostReads::note(const char* op, const c10::IValue& value, bool is_result) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) note(op, item, is_result);
  }
  if (!value.isTensor()) return;
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined() || !tensor.is_cpu() || !tensor.has_storage()) return;
  const c10::Storage& storage = tensor.storage();
  if (tensor.key_set().has(c10::DispatchKey::Python) || storage.data() == nullptr) return;
  const c10::StorageImpl* address = storage.unsafeGetStorageImpl();
  if (reads_.contains(address)) return;
  Read read{storage.getWeakStorageImpl(), op, std::nullopt};
  if (!is_result) read.bytes = bytes_of(*address);
  reads_.emplace(address, std::move(read));
}

std::optional<std::string> HostReads::reader_of_a_changed_one() const {
  for (const auto& [address, read] : reads_) {
    const auto storage = read.storage.lock();
    if (storage && bytes_of(*storage) != read.bytes) return read.op;
  }
  return std::nullopt;
}

}  // namespace gpuops::runtime
