#include "vulkan/memory/budget.h"

#include <algorithm>

#include "vulkan/device/instance.h"
#include "vulkan/memory/memory_types.h"

namespace gpuops::vulkan {

std::optional<uint64_t> free_in_heap(const PhysicalDevice& physical, uint32_t type) {
  if (!physical.reports_budget) return std::nullopt;
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  VkPhysicalDeviceMemoryProperties2 memory{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = &budget};
  Instance::get().api().GetPhysicalDeviceMemoryProperties2(physical.handle, &memory);
  const uint32_t heap = physical.memory.memoryTypes[type].heapIndex;
  // Intel's driver for Windows reports a budget larger than the heap.
  const uint64_t most = std::min(budget.heapBudget[heap], physical.memory.memoryHeaps[heap].size);
  return most - std::min(most, budget.heapUsage[heap]);
}

std::optional<uint64_t> free_memory(const PhysicalDevice& physical) {
  if (!physical.reports_budget) return std::nullopt;
  uint64_t bytes = 0;
  for (const uint32_t type :
       memory_types(physical.memory, physical.info.features, Placement::Video))
    bytes += free_in_heap(physical, type).value_or(0);
  return bytes;
}

}  // namespace gpuops::vulkan
