#include "runtime/devices.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdlib>
#include <map>

#include "runtime/context.h"
#include "runtime/interop.h"
#include "runtime/interrupt.h"
#include "runtime/resident_ranges.h"
#include "vulkan/device/instance.h"

namespace gpuops::runtime {
namespace {

using vulkan::DeviceInfo;

struct OutOfMemory : c10::OutOfMemoryError, vulkan::OutOfMemory {
  using c10::OutOfMemoryError::OutOfMemoryError;
};

std::atomic<bool> forked{false};

using Key = std::pair<c10::DeviceType, c10::DeviceIndex>;
constexpr Key kHost{c10::kCPU, -1};

struct Selection {
  std::mutex mutex;
  std::map<int, Context*> open;  // by Vulkan index
  std::map<Key, int> chosen;     // Vulkan index by torch device
};

Selection& selection() {
  TORCH_CHECK(!forked,
              "gpuops: Vulkan cannot be used in a process that was forked after its first use. "
              "Start workers with the 'spawn' or 'forkserver' method.");
  static auto* const instance = new Selection;
  return *instance;
}

std::string lower(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

std::string describe(const std::vector<DeviceInfo>& all) {
  std::string text = all.empty() ? "no devices" : "";
  for (const DeviceInfo& info : all) {
    text += c10::str(text.empty() ? "" : "; ", info.index, ": ", info.name);
    if (!info.usable()) text += " (lacks " + c10::Join(", ", info.missing) + ")";
  }
  return text;
}

int requested_device(const std::vector<DeviceInfo>& all, const std::string& request) {
  const bool by_index = std::ranges::all_of(request, [](char c) { return std::isdigit(c) != 0; });
  const auto found = std::ranges::find_if(all, [&](const DeviceInfo& info) {
    return info.usable() && (by_index ? request == std::to_string(info.index)
                                      : lower(info.name).find(lower(request)) != std::string::npos);
  });
  TORCH_CHECK(found != all.end(), "gpuops: GPUOPS_DEVICE='", request,
              "' matches no usable device. Vulkan lists ", describe(all));
  return found->index;
}

// The devices of the best kind, the largest first, or the one that GPUOPS_DEVICE names.
std::vector<int> preferred_devices() {
  std::vector<DeviceInfo> all = devices();
  const char* request = std::getenv("GPUOPS_DEVICE");
  if (request != nullptr && *request != '\0') return {requested_device(all, request)};

  TORCH_CHECK(std::ranges::any_of(all, &DeviceInfo::usable),
              "gpuops: no usable Vulkan device. Vulkan lists ", describe(all), ". ",
              vulkan::kInstallAdvice);
  std::erase_if(all, [](const DeviceInfo& info) { return !info.usable(); });
  vulkan::drop_duplicates(all);
  std::ranges::sort(all, {}, [](const DeviceInfo& info) {
    return std::tuple(info.kind, ~info.memory_bytes, info.index);
  });
  std::vector<int> best;
  for (const DeviceInfo& info : all) {
    if (info.kind == all.front().kind) best.push_back(info.index);
  }
  return best;
}

void warn_of_software(int index) {
  const char* request = std::getenv("GPUOPS_DEVICE");
  const DeviceInfo info = devices()[index];
  if (!info.is_software() || (request != nullptr && *request != '\0')) return;
  TORCH_WARN_ONCE("gpuops found no GPU, and runs its kernels on the software driver ", info.name,
                  ". Set GPUOPS_DEVICE=", index, " to silence this notice.");
}

int preferred_device(c10::Device device) {
  const std::vector<int> peers = preferred_devices();
  size_t place = 0;
  if (device.is_privateuseone()) {
    TORCH_CHECK(device.has_index() && std::cmp_less(device.index(), peers.size()),
                "gpuops: ", device,
                " does not exist; the last device is vulkan:", peers.size() - 1);
    place = static_cast<uint8_t>(device.index());
  } else if (const char* rank = std::getenv("LOCAL_RANK")) {
    place = std::strtoul(rank, nullptr, 10) % peers.size();  // one machine's ranks spread out
  }
  warn_of_software(peers[place]);
  return peers[place];
}

int device_matching(c10::Device device) {
  const auto uuid = interop::cuda::uuid(device);
  const std::vector<DeviceInfo> all = devices();
  const auto found = std::ranges::find_if(all, [&](const DeviceInfo& info) {
    return info.uuid == uuid && info.usable() && info.features.external_memory;
  });
  TORCH_CHECK(
      found != all.end(), "gpuops: no Vulkan device can share memory with ", device,
      ". Vulkan lists ", describe(all),
      ". NVIDIA's Vulkan driver comes with its display driver; in a container, set "
      "NVIDIA_DRIVER_CAPABILITIES=all. WSL2 has no such driver, so pass CPU tensors there.");
  return found->index;
}

template <class Action>
void for_open_contexts(const Action& action) {
  Selection& state = selection();
  std::unique_lock selection_lock(state.mutex);
  const auto open = state.open;
  selection_lock.unlock();
  for (const auto& entry : open) {
    const auto lock = lock_device(entry.second->mutex);
    action(*entry.second);
  }
}

}  // namespace

std::vector<DeviceInfo> devices() {
  static std::once_flag first_use;
  std::call_once(first_use, [] {
    platform::call_in_forked_children([] { forked = true; });
    vulkan::on_out_of_memory([](const std::string& message) {
      throw OutOfMemory({"allocate", __FILE__, __LINE__}, message);
    });
  });
  std::vector<DeviceInfo> all;
  for (const auto& physical : vulkan::Instance::get().devices()) all.push_back(physical.info);
  return all;
}

const std::vector<int>& torch_devices() {
  static const auto* const indices = [] {
    try {
      return new std::vector(preferred_devices());
    } catch (const std::exception&) {
      return new std::vector<int>;  // using a device raises the cause
    }
  }();
  return *indices;
}

Context& context_for(c10::Device device) {
  Selection& state = selection();
  const std::scoped_lock lock(state.mutex);
  const Key key = device.is_cpu() ? kHost : Key(device.type(), device.index());
  auto chosen = state.chosen.find(key);
  if (chosen == state.chosen.end()) {
    const int index = device.is_cuda() ? device_matching(device) : preferred_device(device);
    chosen = state.chosen.emplace(key, index).first;
  }
  auto open = state.open.find(chosen->second);
  if (open == state.open.end()) {
    const auto& physical = vulkan::Instance::get().devices()[chosen->second];
    open = state.open.emplace(chosen->second, new Context(physical)).first;
  }
  return *open->second;
}

const DeviceInfo& device_info(c10::Device device) {
  return context_for(device).info();
}

void set_device(int index) {
  Selection& state = selection();
  const std::vector<DeviceInfo> all = devices();
  TORCH_CHECK_INDEX(index >= 0 && std::cmp_less(index, all.size()),
                    "set_device: expected the index of a device, got ", index, ". Vulkan lists ",
                    describe(all));
  TORCH_CHECK(all[index].usable(), "set_device: cannot use ", describe({all[index]}));
  const size_t live = resident_ranges().count(c10::kCPU);
  TORCH_CHECK(live == 0, "set_device: ", live,
              " resident tensors are alive; move them with to_host() and drop them first");
  const std::scoped_lock lock(state.mutex);
  state.chosen[kHost] = index;
}

void wait_idle() {
  if (!forked) for_open_contexts([](Context& context) { context.wait_idle(); });
}

void drain() {
  if (forked) return;
  for_open_contexts([](Context& context) {
    try {
      context.stream.flush();
      context.queue.wait_idle();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the context remembers it
    }
  });
}

void synchronize() {
  for_open_contexts([](Context& context) {
    context.wait_idle();
    context.raise_fault();
  });
}

void empty_cache() {
  for_open_contexts([](Context& context) { context.empty_cache(); });
}

void close_devices() {
  if (forked) return;
  for_open_contexts([](Context& context) {
    context.mutex.lock();
    if (!context.device.is_lost()) context.queue.wait_idle();
  });
}

bool in_forked_child() {
  return forked;
}

void provoke_validation() {
  Context& context = context_for(c10::kCPU);
  const std::scoped_lock lock(context.mutex);
  vulkan::provoke_validation(context.device, context.queue);
}

}  // namespace gpuops::runtime
