#include "vulkan/buffer.h"

#include <fcntl.h>
#include <unistd.h>

#include <string>

#include "vulkan/queue.h"

namespace gpuops::vulkan {
namespace {

constexpr auto kHostPointer = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
constexpr auto kDescriptor = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;
constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
// Vulkan guarantees a coherent mappable type, so nothing here flushes or invalidates.
constexpr VkMemoryPropertyFlags kMapped =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;

std::optional<uint32_t> memory_type(const Device& device, uint32_t allowed, Placement placement) {
  switch (placement) {
    case Placement::MappedVideo:
      return device.memory_type(allowed, kLocal | kMapped, kCached);
    case Placement::Host:
      return device.memory_type(allowed, kMapped, kCached, kLocal);
    default:
      return device.memory_type(allowed, kLocal, 0, kMapped);
  }
}

Memory allocate_memory(const Device& device, uint64_t size, uint32_t type, const void* next) {
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .pNext = next,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo info{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                  .pNext = &flags,
                                  .allocationSize = size,
                                  .memoryTypeIndex = type};
  return {device, device.api().AllocateMemory, info, "vkAllocateMemory"};
}

std::optional<Memory> try_import(const Device& device, uint64_t size, std::optional<uint32_t> type,
                                 const void* import) {
  if (!type) return std::nullopt;
  try {
    return allocate_memory(device, size, *type, import);
  } catch (const Error&) {
    return std::nullopt;  // drivers refuse with any error code; the caller stages instead
  }
}

}  // namespace

Buffer::Buffer(const Device& device, uint64_t size, VkExternalMemoryHandleTypeFlags external,
               VkBufferCreateFlags flags)
    : device_(device), size_(size), shared_(external == kDescriptor) {
  const VkExternalMemoryBufferCreateInfo handles{
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = external};
  const VkBufferCreateInfo create{
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .pNext = external != 0 ? &handles : nullptr,
      .flags = flags,
      .size = size,
      .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
               VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  buffer_ = {device, device.api().CreateBuffer, create, "vkCreateBuffer"};
}

std::shared_ptr<Buffer> Buffer::allocate(const Device& device, uint64_t size, Placement placement) {
  const DeviceInfo& info = device.info();
  // A discrete GPU's driver may grant more than it advertises; lavapipe would crash.
  const uint64_t largest = info.is_software() ? info.max_allocation_bytes : info.memory_bytes;
  if (size > largest) {
    throw OutOfMemory("gpuops: one allocation can hold " + std::to_string(largest) + " bytes");
  }
  const bool exported = placement == Placement::Exported;
  auto buffer = std::make_shared<Buffer>(device, size, exported ? kDescriptor : 0);
  const VkMemoryRequirements needs = buffer->requirements();
  const auto type = memory_type(device, needs.memoryTypeBits, placement);
  if (!type) throw Error("gpuops: " + info.name + " has no suitable memory type");

  const VkExportMemoryAllocateInfo export_info{
      .sType = VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO, .handleTypes = kDescriptor};
  Memory memory = allocate_memory(device, needs.size, *type, exported ? &export_info : nullptr);
  if (placement == Placement::MappedVideo || placement == Placement::Host) {
    void* mapped = nullptr;
    const VkResult result =
        device.api().MapMemory(device.handle(), memory.get(), 0, VK_WHOLE_SIZE, 0, &mapped);
    check(result == VK_ERROR_MEMORY_MAP_FAILED ? VK_ERROR_OUT_OF_DEVICE_MEMORY : result,
          "vkMapMemory");
    buffer->mapped_ = static_cast<std::byte*>(mapped);
  }
  buffer->bind(std::move(memory), needs.size);
  return buffer;
}

std::shared_ptr<Buffer> Buffer::import_host(const Device& device, std::byte* data, uint64_t size) {
  VkMemoryHostPointerPropertiesEXT pointer{
      .sType = VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  if (size > device.info().max_allocation_bytes ||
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
  auto memory = try_import(device, size, memory_type(device, allowed, Placement::Host), &import);
  if (!memory) return nullptr;
  buffer->mapped_ = data;
  buffer->bind(std::move(*memory), size);
  return buffer;
}

std::shared_ptr<Memory> Buffer::import_fd(const Device& device, int fd, uint64_t size) {
  // The validation layer remembers the numbers of descriptors that Vulkan once exported, and would
  // take this one for the same. Those numbers are low.
  if (const int renumbered = fcntl(fd, F_DUPFD_CLOEXEC, 512); renumbered >= 0) {
    close(std::exchange(fd, renumbered));
  }
  const VkImportMemoryFdInfoKHR import{
      .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR, .handleType = kDescriptor, .fd = fd};
  auto memory = try_import(device, size, memory_type(device, ~0U, Placement::Exported), &import);
  if (memory) return std::make_shared<Memory>(std::move(*memory));
  close(fd);  // only a successful import takes the descriptor
  return nullptr;
}

std::shared_ptr<Buffer> Buffer::join(const Device& device, Queue& queue,
                                     std::vector<Piece> pieces) {
  std::vector<VkSparseMemoryBind> binds;
  uint64_t size = 0;
  for (const Piece& piece : pieces) {
    binds.push_back({.resourceOffset = size, .size = piece.size, .memory = piece.memory->get()});
    size += piece.size;
  }
  auto buffer =
      std::make_shared<Buffer>(device, size, kDescriptor, VK_BUFFER_CREATE_SPARSE_BINDING_BIT);
  buffer->requirements();  // the validation layer expects the query before a sparse bind
  buffer->pieces_ = std::move(pieces);
  queue.bind_sparse({.buffer = buffer->handle(),
                     .bindCount = static_cast<uint32_t>(binds.size()),
                     .pBinds = binds.data()});
  buffer->query_address();
  return buffer;
}

int Buffer::export_fd() const {
  const VkMemoryGetFdInfoKHR info{.sType = VK_STRUCTURE_TYPE_MEMORY_GET_FD_INFO_KHR,
                                  .memory = pieces_.front().memory->get(),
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

void Buffer::bind(Memory memory, uint64_t size) {
  check(device_.api().BindBufferMemory(device_.handle(), handle(), memory.get(), 0),
        "vkBindBufferMemory");
  pieces_.push_back({.memory = std::make_shared<Memory>(std::move(memory)), .size = size});
  query_address();
}

void Buffer::query_address() {
  const VkBufferDeviceAddressInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = handle()};
  address_ = device_.api().GetBufferDeviceAddress(device_.handle(), &info);
}

}  // namespace gpuops::vulkan
