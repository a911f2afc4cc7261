// Two 3-D storage images and the descriptors that kernels reach them by. All else that kernels use
// has an address, so nothing else needs descriptors.
#pragma once

#include <array>
#include <memory>

#include "vulkan/memory/memory.h"

namespace gpuops::vulkan {

using TextureBindings = Owned<VkDescriptorSetLayout, &DeviceApi::DestroyDescriptorSetLayout>;

// Of set 0 in a kernel whose variant starts with "texture".
TextureBindings texture_bindings(const Device& device);

class Textures {
 public:
  using Extent = std::array<uint32_t, 3>;

  // A texel is four unsigned integers of `item_bytes`, so that any float keeps its bits. This gives
  // the longest side that such an image may have, or 0 if the device lacks the format.
  static uint32_t longest_side(const Device& device, uint32_t item_bytes);

  Textures(const Device& device, uint32_t item_bytes, const std::array<Extent, 2>& extents);
  ~Textures();
  Textures(const Textures&) = delete;
  Textures& operator=(const Textures&) = delete;

  // Must run once before any kernel uses them. Their contents are arbitrary afterwards.
  void record_first_use(VkCommandBuffer commands) const;
  VkDescriptorSet descriptors() const { return descriptors_; }

 private:
  struct Image {
    std::unique_ptr<Memory> memory;
    Owned<VkImage, &DeviceApi::DestroyImage> image;
    Owned<VkImageView, &DeviceApi::DestroyImageView> view;
  };

  Image make_image(uint32_t item_bytes, Extent extent) const;
  void describe_images();
  uint64_t bytes() const { return images_[0].memory->size() + images_[1].memory->size(); }

  const Device& device_;
  std::array<Image, 2> images_;
  TextureBindings bindings_;
  Owned<VkDescriptorPool, &DeviceApi::DestroyDescriptorPool> pool_;
  VkDescriptorSet descriptors_ = VK_NULL_HANDLE;
};

}  // namespace gpuops::vulkan
