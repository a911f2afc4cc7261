// The tensors of an op on lists, as the table that one dispatch works through.
// See shaders/optim/table.glsl.
#pragma once

#include <vector>

#include "ops/common.h"
#include "shaders/optim/parameters.h"

namespace gpuops::ops::optim {

namespace shader = shaders::optim;

constexpr uint32_t bit(uint32_t slot) {
  return 1U << slot;
}

// A dense tensor on the `vulkan` device, of a floating type that kernels have.
bool is_tabular(const Tensor& tensor);
// Whether two tensors have one device, dtype and shape, and their elements in one order.
bool are_alike(const Tensor& a, const Tensor& b);

// The tensors at one index of the lists, by slot. It does not own them.
struct Row {
  std::array<const Tensor*, shader::SLOTS> tensors{};
  float scalar = 0;
};

// What a kernel does with the slots.
struct Work {
  uint32_t operation;
  uint32_t reads;
  uint32_t writes;
};

// Whether a tensor that one row writes shares memory with one of another row, with a part of
// another of its own row, or with `scalar`. The rows' order would then matter.
bool depend_on_each_other(c10::ArrayRef<Row> rows, Work work, const Tensor& scalar = {});

// The address of a tensor that has no gaps, or 0 if it is undefined.
Address address_of(runtime::Launch& launch, const Tensor& tensor, bool written = false);

// Some rows of one type, on the device.
class Page {
 public:
  Page(runtime::Launch& launch, c10::ArrayRef<const Row*> rows, Work work);

  const shader::Constants& constants() const { return constants_; }
  const shader::Table& table() const { return table_; }

  // Runs a kernel over all the elements. `parameters.table` is filled in.
  template <class Kernel, class Parameters>
  void dispatch(const Kernel& kernel, Parameters parameters) const {
    parameters.table = table_;
    const auto dispatch_groups = [&](runtime::Chunk groups) {
      parameters.table.first_group = u32(groups.first);
      parameters.table.end_group = u32(groups.first + groups.count);
      launch_.dispatch(kernel, parameters, groups.count);
    };
    launch_.for_chunks(table_.end_group, {}, dispatch_groups, {.flops = flops_});
  }

 private:
  runtime::Launch& launch_;
  shader::Constants constants_;
  shader::Table table_{};
  double flops_ = 0;
};

// Leaves out the rows that have no elements. In each row, the tensors in the slots that `work`
// names must be tabular and alike. Other slots are passed as addresses.
void for_each_page(runtime::Launch& launch, c10::ArrayRef<Row> rows, Work work,
                   c10::function_ref<void(const Page&)> body);

}  // namespace gpuops::ops::optim
