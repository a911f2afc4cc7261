#include "runtime/context.h"

#include <c10/util/Exception.h>

#include <algorithm>

#include "runtime/interop.h"
#include "vulkan/device/speed.h"
#include "vulkan/settings.h"

namespace gpuops::runtime {
namespace {

using vulkan::Placement;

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
      faults(allocate(Faults::kBytes, Placement::Host)) {}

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
    link = torch_device.is_cpu() ? interop::make_host_link(*this)
                                 : interop::cuda::make_link(*this, torch_device);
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

void Context::raise_fault() {
  if (const auto fault = faults.find()) {
    wait_idle();  // the kernel may still be writing the record
    faults.raise(*fault);
  }
  if (!queue.is_recording() && queue.retired() == queue.submitted()) faults.forget_harmless_uses();
}

}  // namespace gpuops::runtime
