#include "vulkan/provocation.h"

#include "vulkan/instance.h"

namespace gpuops::vulkan {
namespace {

void create_buffer_without_usage(const Device& device) {
  const VkBufferCreateInfo create{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = 4};
  VkBuffer buffer = VK_NULL_HANDLE;
  if (device.api().CreateBuffer(device.handle(), &create, nullptr, &buffer) == VK_SUCCESS) {
    device.api().DestroyBuffer(device.handle(), buffer, nullptr);
  }
}

void write_twice_without_barrier(const Device& device, Queue& queue) {
  const Span word{.buffer = Buffer::allocate(device, 4, Placement::Host)};
  queue.fill(word, 4, 0);
  queue.fill(word, 4, 1);
  queue.discard();
}

// The second word lies past the buffer's end, but within its page.
void read_past_a_buffer(const Device& device, Queue& queue) {
  struct SumParameters {
    uint64_t values;
    uint64_t sums;
    uint64_t divisor;
    uint32_t count;
  };
  const auto word = Buffer::allocate(device, 4, Placement::Host);
  const SumParameters parameters{.values = word->address(), .sums = word->address(), .count = 2};
  queue.use(word);
  queue.dispatch({"sum", 128, {1}}, std::as_bytes(std::span(&parameters, 1)), 1, false);
  queue.close();
  queue.wait(queue.submit());
}

}  // namespace

void provoke_validation(const Device& device, Queue& queue) {
  if (validation() == Validation::Addresses) read_past_a_buffer(device, queue);
  if (validation() != Validation::Calls) return;
  create_buffer_without_usage(device);
  write_twice_without_barrier(device, queue);
}

}  // namespace gpuops::vulkan
