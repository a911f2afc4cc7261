// Harmless mistakes, made to prove that the validation layer is listening.
#include "shaders/common/strided_copy.comp"
#include "vulkan/device/instance.h"
#include "vulkan/queue/queue.h"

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

// The word that it reads lies past the buffer's end, but within its page.
void read_past_a_buffer(const Device& device, Queue& queue) {
  const auto word = Buffer::allocate(device, 4, Placement::Host);
  const shaders::copy::Parameters parameters{
      .to = word->address(), .from = word->address() + 4, .sizes = {1}, .units = 1};
  queue.use(word);
  queue.dispatch(shaders::copy::strided_copy({.UNIT_BYTES = 4}).specialization(),
                 std::as_bytes(std::span(&parameters, 1)), 1, false);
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
