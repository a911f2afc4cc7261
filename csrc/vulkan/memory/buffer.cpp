#include "vulkan/memory/buffer.h"

#include <algorithm>
#include <string>

#include "vulkan/arithmetic.h"
#include "vulkan/memory/budget.h"
#include "vulkan/queue/queue.h"

namespace gpuops::vulkan {
namespace {

constexpr auto kHostPointer = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
constexpr auto kDescriptor = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;

std::vector<uint32_t> types_for(const Device& device, Placement placement, uint32_t allowed) {
  return memory_types(device.physical().memory, device.info().features, placement, allowed);
}

std::shared_ptr<Memory> allocate_memory(const Device& device, uint64_t size,
                                        std::span<const uint32_t> types, const void* next) {
  if (types.empty()) throw Error("gpuops: " + device.info().name + " has no suitable memory type");
  try {
    return std::make_shared<Memory>(device, size, types.front(), next);
  } catch (const OutOfMemory&) {
    if (types.size() == 1) throw;
    return allocate_memory(device, size, types.subspan(1), next);
  }
}

std::shared_ptr<Memory> try_import(const Device& device, uint64_t size,
                                   const std::vector<uint32_t>& types, const void* import) {
  try {
    return allocate_memory(device, size, types, import);
  } catch (const std::exception&) {
    return nullptr;  // drivers refuse with any error code; the caller stages instead
  }
}

void keep_within_budget(const Device& device, uint64_t size, std::vector<uint32_t>& types) {
  uint64_t most_free = 0;
  const auto is_full = [&](uint32_t type) {
    const uint64_t free = free_in_heap(device.physical(), type).value_or(size);
    most_free = std::max(most_free, free);
    return free < size;
  };
  if (std::erase_if(types, is_full) > 0 && types.empty()) {
    throw_out_of_memory("gpuops: the driver's budget leaves " + std::to_string(most_free) +
                        " bytes, beside what other programs use");
  }
}

// A range rounded out to more than a page may reach into a hole, which must not be imported.
bool is_all_mapped(const Device& device, std::byte* data, uint64_t size) {
  return device.info().host_import_alignment <= platform::page_bytes() ||
         platform::is_mapped(data, size);
}

}  // namespace

Buffer::Buffer(const Device& device, uint64_t size, VkExternalMemoryHandleTypeFlags external,
               VkBufferCreateFlags flags)
    : device_(device), size_(size), shared_(external == kDescriptor) {
  const VkExternalMemoryBufferCreateInfo handles{
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = external};
  const VkBufferCreateInfo create{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                  .pNext = external != 0 ? &handles : nullptr,
                                  .flags = flags,
                                  .size = size,
                                  .usage = kBufferUsage};
  buffer_ = {device, device.api().CreateBuffer, create, "vkCreateBuffer"};
}

std::shared_ptr<Buffer> Buffer::allocate(const Device& device, uint64_t size, Placement placement) {
  const DeviceInfo& info = device.info();
  const uint64_t largest =
      std::min(info.tuning.grants_oversize_memory ? info.memory_bytes : info.max_allocation_bytes,
               device.physical().max_buffer_bytes);
  if (size > largest) {
    throw_out_of_memory("gpuops: one allocation can hold " + std::to_string(largest) + " bytes");
  }
  const bool exported = placement == Placement::Exported;
  auto buffer = std::make_shared<Buffer>(device, size, exported ? kDescriptor : 0);
  const VkMemoryRequirements needs = buffer->requirements();
  const VkExportMemoryAllocateInfo export_info{
      .sType = VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO, .handleTypes = kDescriptor};
  auto types = types_for(device, placement, needs.memoryTypeBits);
  if (placement == Placement::Video || placement == Placement::Resident)
    keep_within_budget(device, needs.size, types);
  auto memory = allocate_memory(device, needs.size, types, exported ? &export_info : nullptr);
  if (placement != Placement::Video && !exported) {
    void* mapped = nullptr;
    const VkResult result =
        device.api().MapMemory(device.handle(), memory->handle(), 0, VK_WHOLE_SIZE, 0, &mapped);
    check(result == VK_ERROR_MEMORY_MAP_FAILED ? VK_ERROR_OUT_OF_DEVICE_MEMORY : result,
          "vkMapMemory");
    buffer->mapped_ = static_cast<std::byte*>(mapped);
  }
  buffer->bind(std::move(memory));
  return buffer;
}

std::shared_ptr<Buffer> Buffer::import_host(const Device& device, std::byte* data, uint64_t size) {
  VkMemoryHostPointerPropertiesEXT pointer{
      .sType = VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  if (size > device.info().max_allocation_bytes || !is_all_mapped(device, data, size) ||
      device.api().GetMemoryHostPointerPropertiesEXT(device.handle(), kHostPointer, data,
                                                     &pointer) != VK_SUCCESS) {
    return nullptr;
  }
  auto buffer = std::make_shared<Buffer>(device, size, kHostPointer);
  const VkMemoryRequirements needs = buffer->requirements();
  if (needs.size > size) return nullptr;
  const VkImportMemoryHostPointerInfoEXT import{
      .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
      .handleType = kHostPointer,
      .pHostPointer = data};
  const uint32_t allowed = needs.memoryTypeBits & pointer.memoryTypeBits;
  auto memory = try_import(device, size, types_for(device, Placement::Host, allowed), &import);
  if (!memory) return nullptr;
  buffer->mapped_ = data;
  buffer->bind(std::move(memory));
  return buffer;
}

std::shared_ptr<Memory> Buffer::import_fd(const Device& device, int fd, uint64_t size) {
  // The validation layer remembers the numbers of descriptors that Vulkan once exported, and would
  // take this one for the same. Those numbers are low.
  fd = platform::renumber_descriptor(fd, 512);
  const VkImportMemoryFdInfoKHR import{
      .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR, .handleType = kDescriptor, .fd = fd};
  auto memory = try_import(device, size, types_for(device, Placement::Exported, ~0U), &import);
  if (!memory) platform::close_descriptor(fd);  // only a successful import takes the descriptor
  return memory;
}

std::shared_ptr<Buffer> Buffer::join(const Device& device, Queue& queue,
                                     std::vector<std::shared_ptr<Memory>> pieces) {
  std::vector<VkSparseMemoryBind> binds;
  uint64_t size = 0;
  for (const auto& piece : pieces) {
    binds.push_back({.resourceOffset = size, .size = piece->size(), .memory = piece->handle()});
    size += piece->size();
  }
  if (size > device.physical().max_buffer_bytes) return nullptr;
  auto buffer =
      std::make_shared<Buffer>(device, size, kDescriptor, VK_BUFFER_CREATE_SPARSE_BINDING_BIT);
  const VkMemoryRequirements needs = buffer->requirements();
  for (const auto& piece : pieces) {
    if ((needs.memoryTypeBits >> piece->type() & 1) == 0 || piece->size() % needs.alignment != 0) {
      return nullptr;
    }
  }
  buffer->pieces_ = std::move(pieces);
  queue.bind_sparse({.buffer = buffer->handle(),
                     .bindCount = static_cast<uint32_t>(binds.size()),
                     .pBinds = binds.data()});
  buffer->query_address();
  return buffer;
}

void Buffer::flush(uint64_t offset, uint64_t bytes) const {
  synchronize(device_.api().FlushMappedMemoryRanges, offset, bytes);
}

void Buffer::invalidate(uint64_t offset, uint64_t bytes) const {
  synchronize(device_.api().InvalidateMappedMemoryRanges, offset, bytes);
}

void Buffer::synchronize(PFN_vkFlushMappedMemoryRanges call, uint64_t offset,
                         uint64_t bytes) const {
  const Memory& memory = *pieces_.front();
  const VkMemoryType& type = device_.physical().memory.memoryTypes[memory.type()];
  if ((type.propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT) != 0) return;
  // The most that nonCoherentAtomSize may be. A pool's blocks never share one.
  constexpr uint64_t kAtom = 256;
  const VkMappedMemoryRange range{.sType = VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE,
                                  .memory = memory.handle(),
                                  .offset = offset / kAtom * kAtom,
                                  .size = round_up(offset % kAtom + bytes, kAtom)};
  check(call(device_.handle(), 1, &range), "a flush of mapped memory");
}

int Buffer::export_fd() const {
  const VkMemoryGetFdInfoKHR info{.sType = VK_STRUCTURE_TYPE_MEMORY_GET_FD_INFO_KHR,
                                  .memory = pieces_.front()->handle(),
                                  .handleType = kDescriptor};
  int fd = -1;
  check(device_.api().GetMemoryFdKHR(device_.handle(), &info, &fd), "vkGetMemoryFdKHR");
  return fd;
}

VkMemoryRequirements Buffer::requirements() const {
  VkMemoryRequirements needs{};
  device_.api().GetBufferMemoryRequirements(device_.handle(), handle(), &needs);
  return needs;
}

void Buffer::bind(std::shared_ptr<Memory> memory) {
  check(device_.api().BindBufferMemory(device_.handle(), handle(), memory->handle(), 0),
        "vkBindBufferMemory");
  pieces_.push_back(std::move(memory));
  query_address();
}

void Buffer::query_address() {
  const VkBufferDeviceAddressInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = handle()};
  address_ = device_.api().GetBufferDeviceAddress(device_.handle(), &info);
}

}  // namespace gpuops::vulkan
