// What every Vulkan layer of the tests needs. A layer is one source file, which includes this and
// defines the two lists of hooks.
#pragma once

#include <vulkan/vk_layer.h>

#include <string_view>
#include <utility>

// Calls `visit(name, hook, next)` for a function that is intercepted.
#define HOOK(name, function) visit(name, function, next<function>)

namespace {

void for_instance_hooks(const auto& visit);
void for_device_hooks(const auto& visit);

PFN_vkGetInstanceProcAddr next_instance_function;
PFN_vkGetDeviceProcAddr next_device_function;
VkInstance served_instance;
VkDevice served_device;

// The next layer's version of the function that `Hook` stands in for.
template <auto Hook>
decltype(Hook) next;

template <class Link>
Link* find_link(const void* chain, VkStructureType type) {
  const auto* link = static_cast<const VkBaseInStructure*>(chain);
  while (link != nullptr && link->sType != type) link = link->pNext;
  return reinterpret_cast<Link*>(const_cast<VkBaseInStructure*>(link));
}

// Takes the loader's link to the next layer, and moves the chain on.
template <class CreateInfo>
auto* take_layer_link(const void* chain, VkStructureType type) {
  auto* info = find_link<CreateInfo>(chain, type);
  while (info->function != VK_LAYER_LINK_INFO) info = find_link<CreateInfo>(info->pNext, type);
  return std::exchange(info->u.pLayerInfo, info->u.pLayerInfo->pNext);
}

VkResult create_instance(const VkInstanceCreateInfo* info, const VkAllocationCallbacks* callbacks,
                         VkInstance* instance) {
  next_instance_function = take_layer_link<VkLayerInstanceCreateInfo>(
                               info->pNext, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO)
                               ->pfnNextGetInstanceProcAddr;
  const VkResult result = reinterpret_cast<PFN_vkCreateInstance>(
      next_instance_function(nullptr, "vkCreateInstance"))(info, callbacks, instance);
  if (result != VK_SUCCESS) return result;
  served_instance = *instance;
  for_instance_hooks([](const char* name, auto hook, auto& below) {
    below = reinterpret_cast<decltype(hook)>(next_instance_function(served_instance, name));
  });
  return result;
}

VkResult create_device(VkPhysicalDevice physical, const VkDeviceCreateInfo* info,
                       const VkAllocationCallbacks* callbacks, VkDevice* device) {
  const auto* link = take_layer_link<VkLayerDeviceCreateInfo>(
      info->pNext, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO);
  next_device_function = link->pfnNextGetDeviceProcAddr;
  const VkResult result = reinterpret_cast<PFN_vkCreateDevice>(link->pfnNextGetInstanceProcAddr(
      served_instance, "vkCreateDevice"))(physical, info, callbacks, device);
  if (result != VK_SUCCESS) return result;
  served_device = *device;
  for_device_hooks([](const char* name, auto hook, auto& below) {
    below = reinterpret_cast<decltype(hook)>(next_device_function(served_device, name));
  });
  return result;
}

// A visitor that looks for the hook named `wanted`.
auto finder(std::string_view wanted, PFN_vkVoidFunction& found) {
  return [wanted, &found](const char* name, auto hook, const auto&... /*below*/) {
    if (wanted == name) found = reinterpret_cast<PFN_vkVoidFunction>(hook);
  };
}

}  // namespace

// The layer's manifest names these two.
extern "C" [[gnu::used]] inline PFN_vkVoidFunction gpuops_device_function(VkDevice device,
                                                                          const char* name) {
  PFN_vkVoidFunction found = nullptr;
  const auto visit = finder(name, found);
  visit("vkGetDeviceProcAddr", gpuops_device_function);
  for_device_hooks(visit);
  return found != nullptr ? found : next_device_function(device, name);
}

extern "C" [[gnu::used]] inline PFN_vkVoidFunction gpuops_instance_function(VkInstance instance,
                                                                            const char* name) {
  PFN_vkVoidFunction found = nullptr;
  const auto visit = finder(name, found);
  visit("vkGetInstanceProcAddr", gpuops_instance_function);
  visit("vkCreateInstance", create_instance);
  visit("vkCreateDevice", create_device);
  for_instance_hooks(visit);
  if (found != nullptr || next_instance_function == nullptr) return found;
  return next_instance_function(instance, name);
}
