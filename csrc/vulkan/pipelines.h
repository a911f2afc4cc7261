// Compute pipelines, compiled on first use. All share one layout: push constants and nothing else.
#pragma once

#include <map>

#include "vulkan/device.h"
#include "vulkan/kernel.h"

namespace gpuops::vulkan {

class Pipelines {
 public:
  static constexpr uint32_t kPushBytes = 128;  // the most that Vulkan guarantees

  explicit Pipelines(const Device& device);

  VkPipelineLayout layout() const { return layout_.get(); }
  VkPipeline get(const Kernel& kernel);

 private:
  using Pipeline = Owned<VkPipeline, &DeviceApi::DestroyPipeline>;

  Pipeline compile(const Kernel& kernel) const;

  const Device& device_;
  Owned<VkPipelineLayout, &DeviceApi::DestroyPipelineLayout> layout_;
  std::map<Kernel, Pipeline> cache_;
};

}  // namespace gpuops::vulkan
