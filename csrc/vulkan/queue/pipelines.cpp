#include "vulkan/queue/pipelines.h"

#include <algorithm>
#include <future>
#include <string>
#include <utility>
#include <vector>

#include "vulkan/counters.h"
#include "vulkan/queue/float_controls.h"
#include "vulkan/settings.h"

namespace gpuops::vulkan {

Pipelines::Pipelines(const Device& device)
    : device_(device), layout_(make_layout(VK_NULL_HANDLE)) {}

Pipelines::Layout Pipelines::make_layout(VkDescriptorSetLayout set) const {
  const VkPushConstantRange range{.stageFlags = VK_SHADER_STAGE_COMPUTE_BIT, .size = kPushBytes};
  const VkPipelineLayoutCreateInfo create{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .setLayoutCount = set != VK_NULL_HANDLE ? 1U : 0U,
                                          .pSetLayouts = &set,
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &range};
  return {device_, device_.api().CreatePipelineLayout, create, "vkCreatePipelineLayout"};
}

VkPipelineLayout Pipelines::layout(const Specialization& kernel) {
  if (!kernel.uses_textures()) return layout_.get();
  if (texture_layout_.get() == VK_NULL_HANDLE) {
    texture_bindings_ = texture_bindings(device_);
    texture_layout_ = make_layout(texture_bindings_.get());
  }
  return texture_layout_.get();
}

const std::shared_ptr<const Pipelines::Pipeline>& Pipelines::get(const Specialization& kernel,
                                                                 uint64_t user,
                                                                 uint64_t completed) {
  auto found = cache_.find(kernel);
  if (found == cache_.end()) {
    expect(kernel);
    compile_expected(user, completed);
    found = cache_.find(kernel);
  }
  found->second.last_user = user;
  return found->second.pipeline;
}

void Pipelines::compile_expected(uint64_t user, uint64_t completed) {
  std::map<Specialization, std::future<Pipeline>> started;
  for (const Specialization& kernel : std::exchange(expected_, {})) {
    if (cache_.contains(kernel)) continue;
    auto thread = std::launch::deferred;  // the first is compiled on this one
    if (!started.empty()) thread |= std::launch::async;
    started[kernel] = std::async(thread, &Pipelines::compile, this, kernel, layout(kernel));
  }
  for (auto& [kernel, pipeline] : started) {
    make_room(completed);
    cache_.emplace(kernel, Entry{std::make_shared<Pipeline>(pipeline.get()), user});
    ++counters.pipelines;
  }
}

void Pipelines::make_room(uint64_t completed) {
  const int64_t most = tuned("max_pipelines", device_.info().tuning.most_pipelines);
  while (!cache_.empty() && std::ssize(cache_) >= most) {
    const auto oldest = std::ranges::min_element(
        cache_, {}, [](const auto& entry) { return entry.second.last_user; });
    if (oldest->second.last_user > completed) return;
    cache_.erase(oldest);
  }
}

Pipelines::Pipeline Pipelines::compile(const Specialization& kernel,
                                       VkPipelineLayout layout) const {
  const auto spirv = with_float_controls(spirv_of(kernel), device_.info());
  const DeviceInfo& info = device_.info();
  if (kernel.threads() > info.max_threads) {
    throw Error("gpuops: " + kernel.name() + " needs workgroups of " +
                std::to_string(kernel.threads()) + " threads, but " + info.name + " allows " +
                std::to_string(info.max_threads));
  }
  const VkShaderModuleCreateInfo source{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                        .codeSize = spirv.size() * sizeof(uint32_t),
                                        .pCode = spirv.data()};
  const Owned<VkShaderModule, &DeviceApi::DestroyShaderModule> shader(
      device_, device_.api().CreateShaderModule, source, "vkCreateShaderModule");

  const auto& values = kernel.constants;
  std::vector<VkSpecializationMapEntry> entries;
  entries.reserve(values.size());
  for (uint32_t id = 0; id < values.size(); ++id) {
    entries.push_back({.constantID = id, .offset = id * 4, .size = 4});
  }
  const VkSpecializationInfo specialization{.mapEntryCount = static_cast<uint32_t>(entries.size()),
                                            .pMapEntries = entries.data(),
                                            .dataSize = values.size() * sizeof(uint32_t),
                                            .pData = values.data()};

  VkComputePipelineCreateInfo create{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = shader.get(),
                .pName = "main",
                .pSpecializationInfo = &specialization},
      .layout = layout};
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfoEXT width{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO_EXT,
      .requiredSubgroupSize = info.subgroup_size};
  if (kernel.full_subgroups && kernel.threads() % info.subgroup_size == 0) {
    create.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT_EXT;
    if (info.subgroup_size != device_.physical().default_subgroup_size) chain(create.stage, width);
  }
  VkPipeline pipeline = VK_NULL_HANDLE;
  check(device_.api().CreateComputePipelines(device_.handle(), VK_NULL_HANDLE, 1, &create, nullptr,
                                             &pipeline),
        "vkCreateComputePipelines");
  return {device_, pipeline};
}

}  // namespace gpuops::vulkan
