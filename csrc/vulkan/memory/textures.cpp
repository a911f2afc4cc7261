#include "vulkan/memory/textures.h"

#include <algorithm>

#include "vulkan/counters.h"
#include "vulkan/device/instance.h"
#include "vulkan/memory/memory_types.h"

namespace gpuops::vulkan {
namespace {

constexpr VkImageSubresourceRange kWhole{VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1};

VkFormat format_of(uint32_t item_bytes) {
  return item_bytes == 2 ? VK_FORMAT_R16G16B16A16_UINT : VK_FORMAT_R32G32B32A32_UINT;
}

// All 0 if the device lacks the format.
VkImageFormatProperties limits_of(const Device& device, uint32_t item_bytes) {
  VkImageFormatProperties limits{};
  const VkResult result = Instance::get().api().GetPhysicalDeviceImageFormatProperties(
      device.physical().handle, format_of(item_bytes), VK_IMAGE_TYPE_3D, VK_IMAGE_TILING_OPTIMAL,
      VK_IMAGE_USAGE_STORAGE_BIT, 0, &limits);
  if (result == VK_ERROR_FORMAT_NOT_SUPPORTED) return {};
  check(result, "vkGetPhysicalDeviceImageFormatProperties");
  return limits;
}

}  // namespace

TextureBindings texture_bindings(const Device& device) {
  const std::array<VkDescriptorSetLayoutBinding, 2> bindings{
      {{0, VK_DESCRIPTOR_TYPE_STORAGE_IMAGE, 1, VK_SHADER_STAGE_COMPUTE_BIT},
       {1, VK_DESCRIPTOR_TYPE_STORAGE_IMAGE, 1, VK_SHADER_STAGE_COMPUTE_BIT}}};
  const VkDescriptorSetLayoutCreateInfo create{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
      .bindingCount = bindings.size(),
      .pBindings = bindings.data()};
  return {device, device.api().CreateDescriptorSetLayout, create, "vkCreateDescriptorSetLayout"};
}

uint32_t Textures::longest_side(const Device& device, uint32_t item_bytes) {
  const VkExtent3D most = limits_of(device, item_bytes).maxExtent;
  return std::min({most.width, most.height, most.depth});
}

Textures::Textures(const Device& device, uint32_t item_bytes, const std::array<Extent, 2>& extents)
    : device_(device),
      images_{make_image(item_bytes, extents[0]), make_image(item_bytes, extents[1])},
      bindings_(texture_bindings(device)) {
  describe_images();
  counters.allocated.add(bytes());
  counters.reserved.add(bytes());
}

Textures::~Textures() {
  counters.allocated.remove(bytes());
  counters.reserved.remove(bytes());
}

Textures::Image Textures::make_image(uint32_t item_bytes, Extent extent) const {
  const DeviceApi& api = device_.api();
  const uint64_t largest = std::min<uint64_t>(limits_of(device_, item_bytes).maxResourceSize,
                                              device_.info().max_allocation_bytes);
  if (uint64_t{4} * item_bytes * extent[0] * extent[1] * extent[2] > largest)
    throw_out_of_memory("gpuops: one texture can hold " + std::to_string(largest) + " bytes");
  const VkImageCreateInfo create{.sType = VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO,
                                 .imageType = VK_IMAGE_TYPE_3D,
                                 .format = format_of(item_bytes),
                                 .extent = {extent[0], extent[1], extent[2]},
                                 .mipLevels = 1,
                                 .arrayLayers = 1,
                                 .samples = VK_SAMPLE_COUNT_1_BIT,
                                 .usage = VK_IMAGE_USAGE_STORAGE_BIT};
  Image made{.image = {device_, api.CreateImage, create, "vkCreateImage"}};
  VkMemoryRequirements needs{};
  api.GetImageMemoryRequirements(device_.handle(), made.image.get(), &needs);
  const std::vector<uint32_t> types = memory_types(
      device_.physical().memory, device_.info().features, Placement::Video, needs.memoryTypeBits);
  if (types.empty())
    throw Error("gpuops: " + device_.info().name +
                " has no memory for textures; use storage='buffer'");
  made.memory = std::make_unique<Memory>(device_, needs.size, types.front(), nullptr);
  check(api.BindImageMemory(device_.handle(), made.image.get(), made.memory->handle(), 0),
        "vkBindImageMemory");
  const VkImageViewCreateInfo view{.sType = VK_STRUCTURE_TYPE_IMAGE_VIEW_CREATE_INFO,
                                   .image = made.image.get(),
                                   .viewType = VK_IMAGE_VIEW_TYPE_3D,
                                   .format = create.format,
                                   .subresourceRange = kWhole};
  made.view = {device_, api.CreateImageView, view, "vkCreateImageView"};
  return made;
}

void Textures::describe_images() {
  const DeviceApi& api = device_.api();
  const VkDescriptorPoolSize size{VK_DESCRIPTOR_TYPE_STORAGE_IMAGE, 2};
  const VkDescriptorPoolCreateInfo create{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                          .maxSets = 1,
                                          .poolSizeCount = 1,
                                          .pPoolSizes = &size};
  pool_ = {device_, api.CreateDescriptorPool, create, "vkCreateDescriptorPool"};
  VkDescriptorSetLayout layout = bindings_.get();
  const VkDescriptorSetAllocateInfo allocate{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
      .descriptorPool = pool_.get(),
      .descriptorSetCount = 1,
      .pSetLayouts = &layout};
  check(api.AllocateDescriptorSets(device_.handle(), &allocate, &descriptors_),
        "vkAllocateDescriptorSets");
  for (uint32_t binding = 0; binding < images_.size(); ++binding) {
    const VkDescriptorImageInfo image{.imageView = images_.at(binding).view.get(),
                                      .imageLayout = VK_IMAGE_LAYOUT_GENERAL};
    const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                     .dstSet = descriptors_,
                                     .dstBinding = binding,
                                     .descriptorCount = 1,
                                     .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_IMAGE,
                                     .pImageInfo = &image};
    api.UpdateDescriptorSets(device_.handle(), 1, &write, 0, nullptr);
  }
}

void Textures::record_first_use(VkCommandBuffer commands) const {
  for (const Image& each : images_) {
    const VkImageMemoryBarrier barrier{
        .sType = VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
        .dstAccessMask = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT,
        .oldLayout = VK_IMAGE_LAYOUT_UNDEFINED,
        .newLayout = VK_IMAGE_LAYOUT_GENERAL,
        .srcQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
        .dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
        .image = each.image.get(),
        .subresourceRange = kWhole};
    device_.api().CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TOP_OF_PIPE_BIT,
                                     VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, 0, 0, nullptr, 0,
                                     nullptr, 1, &barrier);
  }
}

}  // namespace gpuops::vulkan
