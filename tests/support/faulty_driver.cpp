// A Vulkan layer that makes the driver beneath it fail, lack a feature or have small limits.
// tests/support/faulty_driver.py compiles it and sets `gpuops_faults`. It serves one device a
// process.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>

#include "layer.h"

// Mirrored by `Faults` in tests/support/faulty_driver.py. Zero turns each off.
struct Faults {
  // Read when the runtime first asks about the device.
  int64_t hide_int64;
  int64_t hide_host_pointers;
  int64_t max_allocation_bytes;
  int64_t max_allocations;
  int64_t max_grid_width;
  int64_t max_shared_bytes;
  int64_t max_threads;

  int64_t memory_bytes;  // allocations fail beyond this total
  int64_t budget_bytes;  // is reported, and allocations pass it without a word
  int64_t refuse_imports;
  // Of the calls that can run out of memory, `failures` fail once `successes` more have passed.
  std::atomic<int64_t> successes;
  std::atomic<int64_t> failures;
  std::atomic<int64_t> loss;  // a `Loss`, which strikes once `submissions` more have passed
  std::atomic<int64_t> submissions;
  int64_t timestamps_until_step_back;  // counts down as they are read

  // For the tests to read.
  int64_t bytes_allocated;
  int64_t live_imports;
};

// The ways in which a driver may behave once the device is lost. It runs nothing in any of them.
enum Loss : uint8_t {
  kNoLoss,
  kSubmitFails,
  kWaitsFail,
  kTimelinesJump,  // no call fails, and timelines stand at their last value
};

extern "C" {
Faults gpuops_faults;
}

namespace {

Faults& faults = gpuops_faults;
std::atomic<int64_t> struck{kNoLoss};
std::mutex memory_mutex;

// The size of each allocation, or 0 for an import of host memory.
std::map<VkDeviceMemory, int64_t>& allocations() {
  static auto* const instance = new std::map<VkDeviceMemory, int64_t>;
  return *instance;
}

template <class Limit>
void lower(Limit& limit, int64_t to) {
  if (to != 0) limit = std::min(limit, static_cast<Limit>(to));
}

bool runs_out() {
  if (faults.failures == 0 || faults.successes-- > 0) return false;
  --faults.failures;
  return true;
}

void get_properties(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
  next<get_properties>(device, properties);
  VkPhysicalDeviceLimits& limits = properties->limits;
  lower(limits.maxMemoryAllocationCount, faults.max_allocations);
  lower(limits.maxComputeWorkGroupCount[0], faults.max_grid_width);
  lower(limits.maxComputeSharedMemorySize, faults.max_shared_bytes);
  lower(limits.maxComputeWorkGroupInvocations, faults.max_threads);
  lower(limits.maxComputeWorkGroupSize[0], faults.max_threads);
}

void get_properties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2* all) {
  next<get_properties2>(device, all);
  get_properties(device, &all->properties);
  if (auto* v11 = find_link<VkPhysicalDeviceVulkan11Properties>(
          all->pNext, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES)) {
    lower(v11->maxMemoryAllocationSize, faults.max_allocation_bytes);
  }
}

void get_memory2(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2* all) {
  next<get_memory2>(device, all);
  auto* budget = find_link<VkPhysicalDeviceMemoryBudgetPropertiesEXT>(
      all->pNext, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT);
  if (budget == nullptr || faults.budget_bytes == 0) return;
  std::ranges::fill(budget->heapBudget, faults.budget_bytes);
  std::ranges::fill(budget->heapUsage, faults.bytes_allocated);
}

void get_features(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* all) {
  next<get_features>(device, all);
  if (faults.hide_int64 != 0) all->features.shaderInt64 = VK_FALSE;
}

void get_buffer_sharing(VkPhysicalDevice device, const VkPhysicalDeviceExternalBufferInfo* info,
                        VkExternalBufferProperties* properties) {
  next<get_buffer_sharing>(device, info, properties);
  if (faults.hide_host_pointers != 0 &&
      info->handleType == VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT) {
    properties->externalMemoryProperties = {};
  }
}

VkResult allocate_memory(VkDevice device, const VkMemoryAllocateInfo* info,
                         const VkAllocationCallbacks* callbacks, VkDeviceMemory* memory) {
  const std::scoped_lock lock(memory_mutex);
  const auto size = static_cast<int64_t>(info->allocationSize);
  const bool import =
      find_link<void>(info->pNext, VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT) !=
      nullptr;
  const auto exceeds = [](int64_t amount, int64_t limit) { return limit != 0 && amount > limit; };
  if (import && faults.refuse_imports != 0) return VK_ERROR_INVALID_EXTERNAL_HANDLE;
  if (exceeds(size, faults.max_allocation_bytes) ||
      (!import && (exceeds(faults.bytes_allocated + size, faults.memory_bytes) || runs_out()))) {
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  }
  const VkResult result = next<allocate_memory>(device, info, callbacks, memory);
  if (result != VK_SUCCESS) return result;
  faults.bytes_allocated += allocations()[*memory] = import ? 0 : size;
  faults.live_imports += import ? 1 : 0;
  return result;
}

void free_memory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks* callbacks) {
  const std::scoped_lock lock(memory_mutex);
  if (const auto entry = allocations().extract(memory)) {
    faults.bytes_allocated -= entry.mapped();
    faults.live_imports -= entry.mapped() == 0 ? 1 : 0;
  }
  next<free_memory>(device, memory, callbacks);
}

// Stands in for any call that needs memory of its own.
template <class Function>
struct Fallible;

template <class... Arguments>
struct Fallible<VkResult (*)(Arguments...)> {
  static VkResult call(Arguments... arguments) {
    return runs_out() ? VK_ERROR_OUT_OF_DEVICE_MEMORY : next<call>(arguments...);
  }
};

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* infos, VkFence fence) {
  if (struck == kNoLoss && faults.loss != kNoLoss && faults.submissions-- <= 0) {
    // The runtime will free what earlier submissions use, so they must really have ended.
    reinterpret_cast<PFN_vkQueueWaitIdle>(next_device_function(served_device, "vkQueueWaitIdle"))(
        queue);
    struck = faults.loss.load();
  }
  if (struck != kNoLoss) return struck == kSubmitFails ? VK_ERROR_DEVICE_LOST : VK_SUCCESS;
  return runs_out() ? VK_ERROR_OUT_OF_DEVICE_MEMORY : next<submit>(queue, count, infos, fence);
}

VkResult wait(VkDevice device, const VkSemaphoreWaitInfo* info, uint64_t timeout) {
  if (struck == kNoLoss) return next<wait>(device, info, timeout);
  return struck == kWaitsFail ? VK_ERROR_DEVICE_LOST : VK_SUCCESS;
}

VkResult read_timeline(VkDevice device, VkSemaphore semaphore, uint64_t* value) {
  if (struck == kWaitsFail) return VK_ERROR_DEVICE_LOST;
  const VkResult result = next<read_timeline>(device, semaphore, value);
  if (struck == kTimelinesJump) *value = UINT64_MAX;
  return result;
}

VkResult read_timestamp(VkDevice device, VkQueryPool pool, uint32_t first, uint32_t count,
                        size_t bytes, void* ticks, VkDeviceSize stride, VkQueryResultFlags flags) {
  static uint64_t lost_ticks = 0;
  if (--faults.timestamps_until_step_back == 0) lost_ticks += uint64_t{1} << 34;
  const VkResult result =
      next<read_timestamp>(device, pool, first, count, bytes, ticks, stride, flags);
  *static_cast<uint64_t*>(ticks) -= lost_ticks;
  return result;
}

#define FALLIBLE(name) HOOK(#name, Fallible<PFN_##name>::call)

void for_instance_hooks(const auto& visit) {
  HOOK("vkGetPhysicalDeviceProperties", get_properties);
  HOOK("vkGetPhysicalDeviceProperties2", get_properties2);
  HOOK("vkGetPhysicalDeviceMemoryProperties2", get_memory2);
  HOOK("vkGetPhysicalDeviceFeatures2", get_features);
  HOOK("vkGetPhysicalDeviceExternalBufferProperties", get_buffer_sharing);
}

void for_device_hooks(const auto& visit) {
  HOOK("vkAllocateMemory", allocate_memory);
  HOOK("vkFreeMemory", free_memory);
  HOOK("vkQueueSubmit", submit);
  HOOK("vkWaitSemaphores", wait);
  HOOK("vkGetSemaphoreCounterValue", read_timeline);
  HOOK("vkGetQueryPoolResults", read_timestamp);
  FALLIBLE(vkBeginCommandBuffer);
  FALLIBLE(vkBindBufferMemory);
  FALLIBLE(vkCreateBuffer);
  FALLIBLE(vkCreateCommandPool);
  FALLIBLE(vkCreateComputePipelines);
  FALLIBLE(vkMapMemory);
}

}  // namespace
