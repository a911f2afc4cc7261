#include "vulkan/queue/commands.h"

#include <algorithm>

#include "vulkan/arithmetic.h"
#include "vulkan/settings.h"

namespace gpuops::vulkan {
namespace {

constexpr int64_t kMaxGroupsPerAxis = 65535;

}  // namespace

Grid::Grid(const Device& device, uint64_t groups) {
  const auto widest = static_cast<uint64_t>(
      tuned("max_groups_per_axis",
            std::min<int64_t>(kMaxGroupsPerAxis, device.physical().max_grid_width)));
  const uint64_t rows = ceil_div(groups, widest);
  if (rows > kMaxGroupsPerAxis)
    throw Error("gpuops: too many workgroups for one dispatch; split the tensor");
  width = static_cast<uint32_t>(ceil_div(groups, rows));
  height = static_cast<uint32_t>(rows);
}

CommandBuffer::CommandBuffer(const Device& device, VkCommandBufferLevel level) : device_(device) {
  const VkCommandPoolCreateInfo create{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                       .flags = VK_COMMAND_POOL_CREATE_TRANSIENT_BIT,
                                       .queueFamilyIndex = device.queue_family()};
  pool_ = {device, device.api().CreateCommandPool, create, "vkCreateCommandPool"};
  const VkCommandBufferAllocateInfo allocate{
      .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
      .commandPool = pool_.get(),
      .level = level,
      .commandBufferCount = 1};
  check(device.api().AllocateCommandBuffers(device.handle(), &allocate, &handle_),
        "vkAllocateCommandBuffers");
}

void CommandBuffer::begin(VkCommandBufferUsageFlags usage) const {
  check(device_.api().ResetCommandPool(device_.handle(), pool_.get(), 0), "vkResetCommandPool");
  const VkCommandBufferInheritanceInfo nothing{
      .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_INHERITANCE_INFO};
  const VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                       .flags = usage,
                                       .pInheritanceInfo = &nothing};
  check(device_.api().BeginCommandBuffer(handle_, &begin), "vkBeginCommandBuffer");
}

void CommandBuffer::end() const {
  check(device_.api().EndCommandBuffer(handle_), "vkEndCommandBuffer");
}

void CommandBuffer::barrier(VkPipelineStageFlags stages, VkAccessFlags accesses) const {
  const VkMemoryBarrier memory{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                               .srcAccessMask = kWrites,
                               .dstAccessMask = accesses};
  device_.api().CmdPipelineBarrier(handle_, kWork, stages, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

void CommandBuffer::bind(VkPipeline pipeline, VkPipelineLayout layout,
                         std::span<const std::byte> push) const {
  device_.api().CmdBindPipeline(handle_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
  device_.api().CmdPushConstants(handle_, layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                 static_cast<uint32_t>(push.size()), push.data());
}

void CommandBuffer::dispatch(Grid grid) const {
  device_.api().CmdDispatch(handle_, grid.width, grid.height, 1);
}

}  // namespace gpuops::vulkan
