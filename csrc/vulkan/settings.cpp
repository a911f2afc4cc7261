#include "vulkan/settings.h"

#include <atomic>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>

namespace gpuops::vulkan {
namespace {

using Overrides = std::map<std::string, int64_t, std::less<>>;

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

struct Settings {
  std::mutex mutex;
  Overrides overrides = parse_overrides();
  std::atomic<bool> any = !overrides.empty();  // spares ordinary runs the mutex
};

Settings& settings() {
  static auto* const instance = new Settings;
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
  auto& [mutex, overrides, any] = settings();
  if (!any) return chosen;
  const std::scoped_lock lock(mutex);
  const auto found = overrides.find(name);
  return found == overrides.end() ? chosen : found->second;
}

void set_tuning(const std::string& name, std::optional<int64_t> value) {
  auto& [mutex, overrides, any] = settings();
  const std::scoped_lock lock(mutex);
  overrides.erase(name);
  if (value) overrides[name] = *value;
  any = !overrides.empty();
}

}  // namespace gpuops::vulkan
