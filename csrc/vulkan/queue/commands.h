// Command buffers, and the commands that the queue and a sequence both record.
#pragma once

#include <span>

#include "vulkan/device/device.h"

namespace gpuops::vulkan {

constexpr VkPipelineStageFlags kWork =
    VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags kWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
constexpr VkAccessFlags kAccesses =
    kWrites | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT;

// Shaders number their workgroups row by row (`group_index`) and ignore the surplus.
struct Grid {
  Grid(const Device& device, uint64_t groups);

  uint32_t width;
  uint32_t height;
};

// It has a pool of its own, so it needs no lock to be destroyed.
class CommandBuffer {
 public:
  CommandBuffer(const Device& device, VkCommandBufferLevel level);

  VkCommandBuffer handle() const { return handle_; }
  // Forgets the earlier commands.
  void begin(VkCommandBufferUsageFlags usage) const;
  void end() const;

  // Makes all earlier writes visible to these later accesses.
  void barrier(VkPipelineStageFlags stages = kWork, VkAccessFlags accesses = kAccesses) const;
  void bind(VkPipeline pipeline, VkPipelineLayout layout, std::span<const std::byte> push) const;
  void dispatch(Grid grid) const;

 private:
  const Device& device_;
  Owned<VkCommandPool, &DeviceApi::DestroyCommandPool> pool_;
  VkCommandBuffer handle_ = VK_NULL_HANDLE;
};

}  // namespace gpuops::vulkan
