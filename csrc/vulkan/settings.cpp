#include "vulkan/settings.h"

#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>

namespace gpuops::vulkan {
namespace {

using Overrides = std::map<std::string, int64_t, std::less<>>;

std::mutex overrides_mutex;

Overrides parse_overrides() {
  Overrides parsed;
  for (const std::string& item : environment_list("GPUOPS_TUNE")) {
    const size_t equals = item.find('=');
    const char* end = item.data() + item.size();
    int64_t value = 0;
    if (equals == std::string::npos || equals + 1 == item.size() ||
        std::from_chars(item.data() + equals + 1, end, value).ptr != end) {
      throw std::runtime_error("gpuops: GPUOPS_TUNE expects name=integer, got '" + item + "'");
    }
    parsed[item.substr(0, equals)] = value;
  }
  return parsed;
}

Overrides& overrides() {
  static auto* const instance = new Overrides(parse_overrides());
  return *instance;
}

}  // namespace

std::vector<std::string> environment_list(const char* variable) {
  const char* text = std::getenv(variable);
  std::istringstream stream(text != nullptr ? text : "");
  std::vector<std::string> items;
  for (std::string item; std::getline(stream, item, ',');) {
    std::erase(item, ' ');
    if (!item.empty()) items.push_back(item);
  }
  return items;
}

int64_t tuned(std::string_view name, int64_t chosen) {
  const std::scoped_lock lock(overrides_mutex);
  const auto found = overrides().find(name);
  return found == overrides().end() ? chosen : found->second;
}

void set_tuning(const std::string& name, std::optional<int64_t> value) {
  const std::scoped_lock lock(overrides_mutex);
  if (value) {
    overrides()[name] = *value;
  } else {
    overrides().erase(name);
  }
}

}  // namespace gpuops::vulkan
