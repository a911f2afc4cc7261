// One open Vulkan device: its queue, its pools and its links to torch's devices.
#pragma once

#include <c10/util/Exception.h>

#include <memory>
#include <mutex>
#include <optional>

#include "runtime/faults.h"
#include "runtime/link.h"
#include "runtime/stream.h"
#include "vulkan/queue/queue.h"

namespace gpuops::runtime {

// Never destroyed, like the instance.
class Context {
 public:
  explicit Context(const vulkan::PhysicalDevice& physical);

  const vulkan::DeviceInfo& info() const { return device.info(); }

  // Frees the caches and tries again before it throws torch's OutOfMemoryError.
  std::shared_ptr<vulkan::Buffer> allocate(uint64_t bytes, vulkan::Placement placement);

  // The rest need `mutex`.

  Link& link(c10::Device torch_device);
  // Submits what the stream has recorded, and waits for it all.
  void wait_idle();
  void empty_cache();
  // The most work for one submission, measured once a call wants more than a slow GPU is given.
  double submission_flops(double wanted);

  // Throws if a kernel has recorded a fault for this thread.
  void raise_fault();

  vulkan::Device device;
  std::recursive_mutex mutex;  // held for a whole op
  vulkan::Queue queue;
  vulkan::Pool video_pool;
  vulkan::Pool resident_pool;
  vulkan::Pool staging_pool;
  vulkan::Pool pinned_pool;
  Stream stream;

 private:
  void reclaim(bool from_torch);
  void trim_pools();

  std::unique_ptr<Link> host_link_;
  std::unique_ptr<Link> cuda_link_;
  double measured_flops_ = 0;

 public:
  Faults faults;  // last, since making room for it may use all the others
};

}  // namespace gpuops::runtime
