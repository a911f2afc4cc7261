// Compute pipelines, compiled on first use and kept while recently used. All take push constants,
// and only those that use textures take anything else.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "vulkan/device/device.h"
#include "vulkan/memory/textures.h"
#include "vulkan/queue/kernel.h"

namespace gpuops::vulkan {

class Pipelines {
 public:
  static constexpr uint32_t kPushBytes = 128;  // the most that Vulkan guarantees

  using Pipeline = Owned<VkPipeline, &DeviceApi::DestroyPipeline>;

  explicit Pipelines(const Device& device);

  VkPipelineLayout layout(const Specialization& kernel);
  // For the submission numbered `user`. Those up to `completed` need their pipelines no more.
  const std::shared_ptr<const Pipeline>& get(const Specialization& kernel, uint64_t user,
                                             uint64_t completed);
  // It is then compiled beside the next kernel that `get` lacks.
  void expect(const Specialization& kernel) { expected_.insert(kernel); }

 private:
  using Layout = Owned<VkPipelineLayout, &DeviceApi::DestroyPipelineLayout>;

  struct Entry {
    std::shared_ptr<const Pipeline> pipeline;
    uint64_t last_user = 0;
  };

  Layout make_layout(VkDescriptorSetLayout set) const;
  Pipeline compile(const Specialization& kernel, VkPipelineLayout layout) const;
  void compile_expected(uint64_t user, uint64_t completed);
  void make_room(uint64_t completed);

  const Device& device_;
  Layout layout_;
  TextureBindings texture_bindings_;  // these two are made on first use
  Layout texture_layout_;
  std::map<Specialization, Entry> cache_;
  std::set<Specialization> expected_;
};

}  // namespace gpuops::vulkan
