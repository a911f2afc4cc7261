// A shader with its specialization: all that selects a pipeline.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <span>
#include <string_view>

namespace gpuops::vulkan {

struct Kernel {
  std::string_view shader;               // the name of a .comp file; a string literal
  uint32_t threads = 1;                  // constant_id 0, the workgroup size
  std::array<uint32_t, 16> constants{};  // constant_id 1 and up

  void set_from(uint32_t constant_id, std::initializer_list<uint32_t> values) {
    std::ranges::copy(values, constants.begin() + (constant_id - 1));
  }

  auto operator<=>(const Kernel&) const = default;
};

// The SPIR-V that the build embedded; empty if it built no such shader.
std::span<const uint32_t> embedded_spirv(std::string_view shader);

}  // namespace gpuops::vulkan
