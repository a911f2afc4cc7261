#include "vulkan/device/instance.h"

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <string_view>
#include <utility>

#include "vulkan/settings.h"

namespace gpuops::vulkan {
namespace {

constexpr const char* kValidationLayer = "VK_LAYER_KHRONOS_validation";

std::mutex messages_mutex;

std::vector<std::string>& messages() {
  static auto* const instance = new std::vector<std::string>;
  return *instance;
}

VKAPI_ATTR VkBool32 VKAPI_CALL record_message(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                                              VkDebugUtilsMessageTypeFlagsEXT /*type*/,
                                              const VkDebugUtilsMessengerCallbackDataEXT* data,
                                              void* /*user*/) {
  // A loader that is older than the layer asks for this, not knowing what kind of function it is.
  const std::string_view message = data->pMessage;
  if (message.find("grab vkGetPhysicalDeviceVideo") == std::string_view::npos)
    report(data->pMessage);
  return VK_FALSE;
}

template <class Function>
Function global_function(const char* name) {
  return reinterpret_cast<Function>(open_loader()(VK_NULL_HANDLE, name));
}

bool has_extension(std::string_view name) {
  const auto list = global_function<PFN_vkEnumerateInstanceExtensionProperties>(
      "vkEnumerateInstanceExtensionProperties");
  return std::ranges::any_of(
      enumerate<VkExtensionProperties>(
          [&](auto* count, auto* items) { list(nullptr, count, items); }),
      [&](const auto& extension) { return name == extension.extensionName; });
}

VkInstance create_instance() {
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pApplicationName = "gpuops",
                                      .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo create{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                              .pApplicationInfo = &application};
  std::vector<const char*> extensions;
  // MoltenVK is listed only for applications that ask.
  if (has_extension(VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME)) {
    extensions.push_back(VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME);
    create.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
  }
  // Instrumentation is slow, and the layer advises against the other checks beside it.
  const bool addresses = validation() == Validation::Addresses;
  const auto enabled = addresses ? VK_VALIDATION_FEATURE_ENABLE_GPU_ASSISTED_EXT
                                 : VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT;
  const auto disabled = VK_VALIDATION_FEATURE_DISABLE_CORE_CHECKS_EXT;
  VkValidationFeaturesEXT checks{.sType = VK_STRUCTURE_TYPE_VALIDATION_FEATURES_EXT,
                                 .enabledValidationFeatureCount = 1,
                                 .pEnabledValidationFeatures = &enabled,
                                 .disabledValidationFeatureCount = addresses ? 1U : 0U,
                                 .pDisabledValidationFeatures = &disabled};
  if (validation() != Validation::Off) {
    extensions.push_back(VK_EXT_DEBUG_UTILS_EXTENSION_NAME);
    extensions.push_back(VK_EXT_VALIDATION_FEATURES_EXTENSION_NAME);
    chain(create, checks);
    create.enabledLayerCount = 1;
    create.ppEnabledLayerNames = &kValidationLayer;
  }
  create.enabledExtensionCount = static_cast<uint32_t>(extensions.size());
  create.ppEnabledExtensionNames = extensions.data();

  VkInstance instance = VK_NULL_HANDLE;
  const VkResult result =
      global_function<PFN_vkCreateInstance>("vkCreateInstance")(&create, nullptr, &instance);
  if (result == VK_ERROR_LAYER_NOT_PRESENT) {
    throw Error(std::string("gpuops: GPUOPS_VALIDATE is set, but the loader cannot load ") +
                kValidationLayer);
  }
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) {
    throw Error(std::string("gpuops: the Vulkan loader found no driver. ") + kInstallAdvice);
  }
  check(result, "vkCreateInstance");
  return instance;
}

void listen_to_validation(const InstanceApi& api, VkInstance instance) {
  // Instrumentation warns of each feature that it turns on for itself.
  const VkDebugUtilsMessageSeverityFlagsEXT warnings =
      validation() == Validation::Calls ? VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT : 0;
  const VkDebugUtilsMessengerCreateInfoEXT create{
      .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
      .messageSeverity = warnings | VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
      .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT |
                     VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
      .pfnUserCallback = record_message};
  VkDebugUtilsMessengerEXT messenger = VK_NULL_HANDLE;
  check(api.CreateDebugUtilsMessengerEXT(instance, &create, nullptr, &messenger),
        "vkCreateDebugUtilsMessengerEXT");
}

}  // namespace

const Instance& Instance::get() {
  static const auto* const instance = new Instance;
  return *instance;
}

Instance::Instance() {
  handle_ = create_instance();
  api_ = load_instance_api(handle_);
  if (validation() != Validation::Off) listen_to_validation(api_, handle_);
  for (VkPhysicalDevice handle : enumerate<VkPhysicalDevice>([&](auto* count, auto* items) {
         api_.EnumeratePhysicalDevices(handle_, count, items);
       })) {
    devices_.push_back(inspect(handle_, api_, handle, static_cast<int>(devices_.size())));
  }
}

Validation validation() {
  static const Validation asked = [] {
    using Words = std::vector<std::string>;
    const Words words = environment_list("GPUOPS_VALIDATE");
    if (words == Words{"gpu"}) return Validation::Addresses;
    return words == Words{"1"} ? Validation::Calls : Validation::Off;
  }();
  return asked;
}

void report(const std::string& message) {
  std::fprintf(stderr, "gpuops validation: %s\n", message.c_str());
  const std::scoped_lock lock(messages_mutex);
  messages().push_back(message);
}

std::vector<std::string> take_validation_messages() {
  const std::scoped_lock lock(messages_mutex);
  return std::exchange(messages(), {});
}

}  // namespace gpuops::vulkan
