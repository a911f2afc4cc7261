#include "bridge/devices.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdlib>
#include <map>

#include "bridge/context.h"
#include "bridge/cuda/interop.h"
#include "bridge/resident_ranges.h"
#include "vulkan/instance.h"

namespace gpuops::bridge {
namespace {

using vulkan::DeviceInfo;

struct OutOfMemory : c10::OutOfMemoryError, vulkan::OutOfMemory {
  using c10::OutOfMemoryError::OutOfMemoryError;
};

std::atomic<bool> forked{false};

struct Selection {
  std::mutex mutex;
  std::map<int, Context*> open;  // by Vulkan index
  std::map<int, int> chosen;     // Vulkan index by CUDA index, or by kHost
};

constexpr int kHost = -1;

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

int default_device() {
  const std::vector<DeviceInfo> all = devices();
  const char* request = std::getenv("GPUOPS_DEVICE");
  if (request != nullptr && *request != '\0') return requested_device(all, request);

  const auto best = std::ranges::min_element(all, {}, [](const DeviceInfo& info) {
    return std::tuple(!info.usable(), info.kind, ~info.memory_bytes);
  });
  TORCH_CHECK(best != all.end() && best->usable(), "gpuops: no usable Vulkan device. Vulkan lists ",
              describe(all), ". ", vulkan::kInstallAdvice);
  if (best->is_software()) {
    TORCH_WARN_ONCE("gpuops found no GPU, and runs its kernels on the software driver ", best->name,
                    ". Set GPUOPS_DEVICE=", best->index, " to silence this notice.");
  }
  // The ranks on one machine spread over its GPUs.
  std::vector<int> peers;
  for (const DeviceInfo& info : all) {
    if (info.usable() && info.kind == best->kind) peers.push_back(info.index);
  }
  const char* rank = std::getenv("LOCAL_RANK");
  return rank != nullptr ? peers[std::strtoul(rank, nullptr, 10) % peers.size()] : best->index;
}

int device_matching(c10::Device device) {
  const auto uuid = cuda::uuid(device);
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
    const std::scoped_lock lock(entry.second->mutex);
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

Context& context_for(c10::Device device) {
  Selection& state = selection();
  const std::scoped_lock lock(state.mutex);
  const int key = device.is_cpu() ? kHost : device.index();
  if (!state.chosen.contains(key)) {
    const int index = device.is_cpu() ? default_device() : device_matching(device);
    state.chosen[key] = index;
  }
  const int index = state.chosen[key];
  if (!state.open.contains(index)) {
    auto* context = new Context(vulkan::Instance::get().devices()[index]);
    state.open[index] = context;
  }
  return *state.open[index];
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
  if (!forked) for_open_contexts([](Context& context) { context.queue.wait_idle(); });
}

void synchronize() {
  for_open_contexts([](Context& context) {
    context.queue.wait_idle();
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

}  // namespace gpuops::bridge
