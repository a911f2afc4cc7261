// A shader with values for its constants, which shaders/common/interface.h declares.
#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "vulkan/platform.h"

namespace gpuops::vulkan {

constexpr uint32_t kMaxConstants = 40;

// All that selects a pipeline. The names last as long as the process.
struct Specialization {
  std::string_view shader;
  std::string_view variant;  // see shaders/variants.cmake
  bool full_subgroups = false;
  std::array<uint32_t, kMaxConstants> constants{};  // by constant_id

  uint32_t threads() const { return constants[0]; }
  bool uses_textures() const { return variant.starts_with("texture"); }
  std::string name() const {
    return std::string(shader).append(variant.empty() ? "" : "_").append(variant);
  }
  bool operator<(const Specialization& other) const {
    return std::tie(shader, variant, full_subgroups, constants) <
           std::tie(other.shader, other.variant, other.full_subgroups, other.constants);
  }
};

// A kernel's call, kept for later.
struct Dispatch {
  Specialization kernel;
  std::vector<std::byte> push;
  int64_t groups;
  bool independent;  // of the dispatches since the last barrier
};

template <uint32_t Id, class Type>
  requires(Id < kMaxConstants)
struct Constant {
  template <std::integral Given>
    requires(std::same_as<Given, bool> == std::same_as<Type, bool>)
  constexpr Constant(Given given) : value(static_cast<uint32_t>(given)) {}
  constexpr operator Type() const { return static_cast<Type>(value); }

  uint32_t id = Id;
  uint32_t value;
};

template <class Parameters, class Constants>
struct Kernel : Constants {
  std::string_view shader;
  std::string_view variant;
  // Every subgroup has the device's `subgroup_size` lanes. Otherwise the driver chooses the width,
  // which on Intel decides how many registers a thread has.
  bool full_subgroups = false;

  Specialization specialization() const {
    Specialization made{shader, variant, full_subgroups};
    using IdsAndValues = std::array<std::array<uint32_t, 2>, sizeof(Constants) / 8>;
    for (const auto [id, value] : std::bit_cast<IdsAndValues, Constants>(*this))
      made.constants[id] = value;
    return made;
  }
};

// A dispatch with its constants and parameters under their names.
template <class Parameters, class Constants>
struct Call {
  Kernel<Parameters, Constants> kernel;
  Parameters p;
  int64_t groups;

  Dispatch dispatch() const {
    const auto push = std::as_bytes(std::span(&p, 1));
    return {kernel.specialization(), {push.begin(), push.end()}, groups, false};
  }
};

template <class Parameters, class Constants>
struct Shader {
  std::string_view name;

  Kernel<Parameters, Constants> operator()(Constants values, std::string_view variant = {}) const {
    return {values, name, variant};
  }
};

// The SPIR-V that the build embedded, by the name of each shader and variant.
GPUOPS_API const std::map<std::string, std::span<const uint32_t>>& embedded_spirv();
// Keeps SPIR-V that was compiled at run time, and returns the name for its kernels.
std::string_view add_spirv(const std::string& name, std::string_view bytes);
// Embedded or added.
std::span<const uint32_t> spirv_of(const Specialization& kernel);
// Whether the build has the variants with this need.
bool is_built(std::string_view need);

}  // namespace gpuops::vulkan
