#include "bridge/context.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <cstring>

#include "bridge/cuda/interop.h"
#include "shaders/common/interface.h"
#include "vulkan/settings.h"
#include "vulkan/speed.h"

namespace gpuops::bridge {
namespace {

using shaders::common::Fault;
using vulkan::Placement;

constexpr const char* kEarlier = " (found on the GPU during an earlier call)";
constexpr size_t kFaultSlots = 128;

vulkan::Pool::Source source(Context& context, Placement placement) {
  return [&context, placement](uint64_t bytes) { return context.allocate(bytes, placement); };
}

}  // namespace

Context::Context(const vulkan::PhysicalDevice& physical)
    : device(physical),
      queue(device, [this] { reclaim(true); }),
      video_pool(source(*this, Placement::Video)),
      resident_pool(source(*this, Placement::Resident)),
      staging_pool(source(*this, Placement::Staging)),
      pinned_pool(source(*this, Placement::Host)),
      stream(*this),
      faults_(allocate(kFaultSlots * sizeof(Fault), Placement::Host)) {
  std::memset(faults_->mapped(), 0, faults_->size());
}

std::shared_ptr<vulkan::Buffer> Context::allocate(uint64_t bytes, Placement placement) {
  for (bool retried = false;; retried = true) {
    try {
      return vulkan::Buffer::allocate(device, bytes, placement);
    } catch (const c10::OutOfMemoryError& error) {
      TORCH_CHECK_WITH(OutOfMemoryError, !retried, error.msg(), ": tried to allocate ", bytes,
                       " bytes on ", info().name);
    }
    // Only try: torch's CUDA allocator calls here under its own lock, which an op may be awaiting.
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (lock) stream.flush();
    lock ? reclaim(placement != Placement::Exported) : trim_pools();
  }
}

// It may come in the middle of a command, so it submits nothing.
void Context::reclaim(bool from_torch) {
  queue.wait_idle();
  stream.trim();
  if (host_link_) host_link_->trim();
  if (cuda_link_) cuda_link_->trim();
  trim_pools();
  if (from_torch && cuda_link_) cuda_link_->trim_torch();
}

void Context::trim_pools() {
  for (vulkan::Pool* pool : {&video_pool, &resident_pool, &staging_pool, &pinned_pool}) {
    pool->trim();
  }
}

double Context::submission_flops(double wanted) {
  const bool needed = wanted > vulkan::kLeastSubmissionFlops && measured_flops_ == 0;
  if (needed && vulkan::tuned("measure_speed", info().tuning.has_watchdog ? 1 : 0) != 0) {
    queue.wait_idle();
    measured_flops_ = vulkan::measure_submission_flops(device);
  }
  return std::max(measured_flops_, vulkan::kLeastSubmissionFlops);
}

Link& Context::link(c10::Device torch_device) {
  if (torch_device.is_privateuseone()) return stream;
  auto& link = torch_device.is_cpu() ? host_link_ : cuda_link_;
  if (!link) {
    link = torch_device.is_cpu() ? make_host_link(*this) : cuda::make_link(*this, torch_device);
  }
  return *link;
}

void Context::wait_idle() {
  stream.flush();
  stream.wait(queue.submitted());
}

void Context::empty_cache() {
  wait_idle();
  reclaim(false);
}

vulkan::Span Context::fault_slot(const char* message) {
  const size_t slot = std::ranges::find(fault_messages_, message) - fault_messages_.begin();
  TORCH_INTERNAL_ASSERT(slot < kFaultSlots);
  if (slot == fault_messages_.size()) fault_messages_.push_back(message);
  return {.buffer = faults_, .offset = slot * sizeof(Fault)};
}

void Context::raise_fault() {
  auto* faults = reinterpret_cast<volatile Fault*>(faults_->mapped());
  for (size_t slot = 0; slot < fault_messages_.size(); ++slot) {
    if (faults[slot].raised == 0) continue;
    wait_idle();  // the kernel may still be writing the record
    faults[slot].raised = 0;
    std::string message = fault_messages_[slot];
    TORCH_CHECK(message.find("{}") != std::string::npos, message, kEarlier);
    for (const int64_t value : {faults[slot].index, faults[slot].limit}) {
      message.replace(message.find("{}"), 2, std::to_string(value));
    }
    TORCH_CHECK_INDEX(false, message, kEarlier);
  }
}

}  // namespace gpuops::bridge
