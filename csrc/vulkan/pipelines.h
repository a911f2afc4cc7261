// Compute pipelines, compiled on first use and kept while recently used. All share one layout: push
// constants and nothing else.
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
  // For the submission numbered `user`. Those up to `completed` need their pipelines no more.
  VkPipeline get(const Specialization& kernel, uint64_t user, uint64_t completed);

 private:
  using Pipeline = Owned<VkPipeline, &DeviceApi::DestroyPipeline>;

  struct Entry {
    Pipeline pipeline;
    uint64_t last_user = 0;
  };

  Pipeline compile(const Specialization& kernel) const;
  void make_room(uint64_t completed);

  const Device& device_;
  Owned<VkPipelineLayout, &DeviceApi::DestroyPipelineLayout> layout_;
  std::map<Specialization, Entry> cache_;
};

}  // namespace gpuops::vulkan
