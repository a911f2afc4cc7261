// The CPU tensors that one thread's ops read, so that a graph can tell when one has changed.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/Storage.h>

#include <map>

namespace gpuops::runtime {

class HostReads {
 public:
  // Starts to watch this thread's ops, those on the CPU included.
  HostReads();
  ~HostReads();
  HostReads(const HostReads&) = delete;
  HostReads& operator=(const HostReads&) = delete;

  void stop();
  // The name of an op that read a tensor which now has other values.
  std::optional<std::string> reader_of_a_changed_one() const;

 private:
  struct Read {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::string op;
    std::optional<std::string> bytes;  // one that an op has made gets its values later
  };

  void note(const char* op, const c10::IValue& value, bool is_result);

  std::optional<at::CallbackHandle> callback_;
  std::map<const c10::StorageImpl*, Read> reads_;
};

}  // namespace gpuops::runtime
