#include "vulkan/queue/kernel.h"

#include <cstring>
#include <mutex>

namespace gpuops::vulkan {
namespace {

std::mutex mutex;

// Never destroyed, since pipelines and graphs hold the names.
std::map<std::string, std::vector<uint32_t>>& added_spirv() {
  static auto* const all = new std::map<std::string, std::vector<uint32_t>>;
  return *all;
}

}  // namespace

std::string_view add_spirv(const std::string& name, std::string_view bytes) {
  std::vector<uint32_t> words(bytes.size() / sizeof(uint32_t));
  std::memcpy(words.data(), bytes.data(), words.size() * sizeof(uint32_t));
  const std::scoped_lock lock(mutex);
  return added_spirv().try_emplace(name, std::move(words)).first->first;
}

std::span<const uint32_t> spirv_of(const Specialization& kernel) {
  const std::string name = kernel.name();
  if (embedded_spirv().contains(name)) return embedded_spirv().at(name);
  const std::scoped_lock lock(mutex);
  return added_spirv().at(name);
}

}  // namespace gpuops::vulkan
