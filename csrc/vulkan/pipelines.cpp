#include "vulkan/pipelines.h"

#include <string>
#include <vector>

#include "vulkan/counters.h"

namespace gpuops::vulkan {

Pipelines::Pipelines(const Device& device) : device_(device) {
  const VkPushConstantRange range{.stageFlags = VK_SHADER_STAGE_COMPUTE_BIT, .size = kPushBytes};
  const VkPipelineLayoutCreateInfo create{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &range};
  layout_ = {device, device.api().CreatePipelineLayout, create, "vkCreatePipelineLayout"};
}

VkPipeline Pipelines::get(const Kernel& kernel) {
  auto found = cache_.find(kernel);
  if (found == cache_.end()) {
    found = cache_.emplace(kernel, compile(kernel)).first;
    ++counters.pipelines;
  }
  return found->second.get();
}

Pipelines::Pipeline Pipelines::compile(const Kernel& kernel) const {
  const auto spirv = embedded_spirv(kernel.shader);
  if (spirv.empty()) throw Error("gpuops: this build has no shader " + std::string(kernel.shader));
  const VkShaderModuleCreateInfo source{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                        .codeSize = spirv.size_bytes(),
                                        .pCode = spirv.data()};
  const Owned<VkShaderModule, &DeviceApi::DestroyShaderModule> shader(
      device_, device_.api().CreateShaderModule, source, "vkCreateShaderModule");

  std::vector<uint32_t> values{kernel.threads};
  values.insert(values.end(), kernel.constants.begin(), kernel.constants.end());
  std::vector<VkSpecializationMapEntry> entries;
  entries.reserve(values.size());
  for (uint32_t id = 0; id < values.size(); ++id) {
    entries.push_back({.constantID = id, .offset = id * 4, .size = 4});
  }
  const VkSpecializationInfo specialization{.mapEntryCount = static_cast<uint32_t>(entries.size()),
                                            .pMapEntries = entries.data(),
                                            .dataSize = values.size() * sizeof(uint32_t),
                                            .pData = values.data()};

  const DeviceInfo& info = device_.info();
  VkComputePipelineCreateInfo create{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = shader.get(),
                .pName = "main",
                .pSpecializationInfo = &specialization},
      .layout = layout()};
  if (info.features.full_subgroups && kernel.threads % info.subgroup_size == 0) {
    create.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT_EXT;
  }
  VkPipeline pipeline = VK_NULL_HANDLE;
  check(device_.api().CreateComputePipelines(device_.handle(), VK_NULL_HANDLE, 1, &create, nullptr,
                                             &pipeline),
        "vkCreateComputePipelines");
  return {device_, pipeline};
}

}  // namespace gpuops::vulkan
