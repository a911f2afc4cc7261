// A Vulkan layer that gives the driver beneath it the quirk of another, which the environment
// variable DRIVER_QUIRK names.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <span>
#include <vector>

#include "layer.h"

namespace {

bool has_quirk(std::string_view name) {
  const char* quirk = std::getenv("DRIVER_QUIRK");
  return quirk != nullptr && name == quirk;
}

// "crash": asking about anything beyond Vulkan 1.2's own features ends the process.
void crash() {
  std::abort();
}

void get_features(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* all) {
  for (auto* link = static_cast<VkBaseOutStructure*>(all->pNext); link; link = link->pNext) {
    if (link->sType > VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES) crash();
  }
  next<get_features>(device, all);
}

// "miscompile": dot products take signed bytes for unsigned ones.
VkResult create_shader(VkDevice device, const VkShaderModuleCreateInfo* info,
                       const VkAllocationCallbacks* callbacks, VkShaderModule* shader) {
  constexpr uint32_t kHeaderWords = 5;
  constexpr uint32_t kSignedDot = 4450;  // OpUDot follows it
  std::vector<uint32_t> code(info->pCode, info->pCode + info->codeSize / 4);
  for (size_t i = kHeaderWords; i < code.size(); i += code[i] >> 16) {
    if ((code[i] & 0xFFFF) == kSignedDot) ++code[i];
  }
  VkShaderModuleCreateInfo changed = *info;
  changed.pCode = code.data();
  return next<create_shader>(device, &changed, callbacks, shader);
}

// "incoherent": no memory type is both cached and coherent. The cached one, which comes last, is
// mapped as a copy that only flushing and invalidating bring up to date.
uint32_t cached_type;
uint32_t real_type;

struct Copy {
  std::vector<std::byte> bytes;
  std::byte* real = nullptr;
};

std::map<VkDeviceMemory, Copy>& copies() {
  static auto* const instance = new std::map<VkDeviceMemory, Copy>;
  return *instance;
}

void get_memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties* memory) {
  next<get_memory>(device, memory);
  cached_type = memory->memoryTypeCount++;
  for (uint32_t i = 0; i < cached_type; ++i) {
    VkMemoryType& type = memory->memoryTypes[i];
    if ((type.propertyFlags & VK_MEMORY_PROPERTY_HOST_CACHED_BIT) == 0) continue;
    real_type = i;
    memory->memoryTypes[cached_type] = {type.propertyFlags & ~VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
                                        type.heapIndex};
    type.propertyFlags &= ~VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  }
}

void get_needs(VkDevice device, VkBuffer buffer, VkMemoryRequirements* needs) {
  next<get_needs>(device, buffer, needs);
  needs->memoryTypeBits |= (needs->memoryTypeBits >> real_type & 1) << cached_type;
}

VkResult allocate(VkDevice device, const VkMemoryAllocateInfo* info,
                  const VkAllocationCallbacks* callbacks, VkDeviceMemory* memory) {
  const bool cached = info->memoryTypeIndex == cached_type;
  VkMemoryAllocateInfo real = *info;
  if (cached) real.memoryTypeIndex = real_type;
  const VkResult result = next<allocate>(device, &real, callbacks, memory);
  copies().erase(*memory);
  if (cached) copies()[*memory].bytes.resize(info->allocationSize, std::byte{0xFF});
  return result;
}

VkResult map_memory(VkDevice device, VkDeviceMemory memory, VkDeviceSize offset, VkDeviceSize size,
                    VkMemoryMapFlags flags, void** data) {
  const VkResult result = next<map_memory>(device, memory, offset, size, flags, data);
  if (const auto copy = copies().find(memory); copy != copies().end()) {
    copy->second.real = static_cast<std::byte*>(std::exchange(*data, copy->second.bytes.data()));
  }
  return result;
}

template <bool Flush>
VkResult synchronize(VkDevice /*device*/, uint32_t count, const VkMappedMemoryRange* ranges) {
  for (const VkMappedMemoryRange& range : std::span(ranges, count)) {
    Copy& copy = copies().at(range.memory);
    if (range.offset + range.size > copy.bytes.size()) crash();
    std::byte* const cached = copy.bytes.data() + range.offset;
    std::byte* const real = copy.real + range.offset;
    std::memcpy(Flush ? real : cached, Flush ? cached : real, range.size);
  }
  return VK_SUCCESS;
}

void for_instance_hooks(const auto& visit) {
  if (has_quirk("incoherent")) HOOK("vkGetPhysicalDeviceMemoryProperties", get_memory);
  if (!has_quirk("crash")) return;
  HOOK("vkGetPhysicalDeviceFeatures2", get_features);
  HOOK("vkGetPhysicalDeviceExternalBufferProperties", crash);
  HOOK("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", crash);
}

void for_device_hooks(const auto& visit) {
  if (has_quirk("miscompile")) HOOK("vkCreateShaderModule", create_shader);
  if (!has_quirk("incoherent")) return;
  HOOK("vkGetBufferMemoryRequirements", get_needs);
  HOOK("vkAllocateMemory", allocate);
  HOOK("vkMapMemory", map_memory);
  HOOK("vkFlushMappedMemoryRanges", synchronize<true>);
  HOOK("vkInvalidateMappedMemoryRanges", synchronize<false>);
}

}  // namespace
