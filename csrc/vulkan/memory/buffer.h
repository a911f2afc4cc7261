// Buffers with a device address, over memory that is allocated, imported or exported.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "vulkan/memory/memory.h"
#include "vulkan/memory/memory_types.h"

namespace gpuops::vulkan {

class Queue;

class Buffer {
 public:
  static std::shared_ptr<Buffer> allocate(const Device& device, uint64_t size, Placement placement);

  // Null if the driver refuses. `data` and `size` are multiples of `host_import_alignment`.
  static std::shared_ptr<Buffer> import_host(const Device& device, std::byte* data, uint64_t size);

  // Memory that another API exported. Takes ownership of `fd`. Null if the driver refuses.
  static std::shared_ptr<Memory> import_fd(const Device& device, int fd, uint64_t size);

  // One sparse buffer over imported pieces laid end to end. Null if the device cannot bind them.
  static std::shared_ptr<Buffer> join(const Device& device, Queue& queue,
                                      std::vector<std::shared_ptr<Memory>> pieces);

  Buffer(const Device& device, uint64_t size, VkExternalMemoryHandleTypeFlags external,
         VkBufferCreateFlags flags = 0);

  VkBuffer handle() const { return buffer_.get(); }
  uint64_t size() const { return size_; }
  uint64_t address() const { return address_; }
  std::byte* mapped() const { return mapped_; }
  bool shared_with_other_api() const { return shared_; }

  // For Placement::Staging: after the CPU has written a range, and before it reads one.
  void flush(uint64_t offset, uint64_t bytes) const;
  void invalidate(uint64_t offset, uint64_t bytes) const;

  // For Placement::Exported. The caller owns the descriptor.
  int export_fd() const;
  uint64_t allocation_size() const { return pieces_.front()->size(); }

 private:
  VkMemoryRequirements requirements() const;
  void bind(std::shared_ptr<Memory> memory);
  void query_address();
  void synchronize(PFN_vkFlushMappedMemoryRanges call, uint64_t offset, uint64_t bytes) const;

  const Device& device_;
  uint64_t size_;
  bool shared_;
  std::vector<std::shared_ptr<Memory>> pieces_;
  Owned<VkBuffer, &DeviceApi::DestroyBuffer> buffer_;
  uint64_t address_ = 0;
  std::byte* mapped_ = nullptr;
};

// A position in a buffer, which it keeps alive. With no buffer, it is a bare address.
struct Span {
  std::shared_ptr<const Buffer> buffer;
  uint64_t offset = 0;

  uint64_t address() const { return (buffer ? buffer->address() : 0) + offset; }
  std::byte* mapped() const { return buffer->mapped() + offset; }
  Span operator+(uint64_t bytes) const { return {.buffer = buffer, .offset = offset + bytes}; }
};

}  // namespace gpuops::vulkan
