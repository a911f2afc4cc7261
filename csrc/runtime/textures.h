// Textures on the GPU that serves a torch device. See vulkan/textures.h.
#pragma once

#include <c10/core/Device.h>

#include <array>
#include <memory>

namespace gpuops::vulkan {
class Textures;
}

namespace gpuops::runtime {

using Textures = std::shared_ptr<const vulkan::Textures>;

// 0 if the GPU lacks the format.
int64_t longest_texture_side(c10::Device device, uint32_t item_bytes);
Textures make_textures(c10::Device device, uint32_t item_bytes,
                       const std::array<std::array<uint32_t, 3>, 2>& extents);

}  // namespace gpuops::runtime
